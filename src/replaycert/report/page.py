"""One self-contained page. It runs no script, loads nothing, and escapes all text."""

from html import escape
from typing import Any

import jinja2

ROWS_ON_THE_PAGE = 1000


def render(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("replaycert.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"figure": figure, "share": "{:.1%}".format}
    return environment.get_template(template).render(values)


def framed(page: str, height: int) -> str:
    """For a notebook, whose own styles the page must not touch."""
    size = f"width: 100%; height: {height}px; border: 0"
    return f'<iframe sandbox style="{size}" srcdoc="{escape(page)}"></iframe>'


def figure(value: object) -> str:
    match value:
        case None:
            return "-"
        case bool():
            return "yes" if value else "no"
        case float():
            return f"{value:,.0f}" if abs(value) >= 999.5 else f"{value:.3g}"
        case int():
            return f"{value:,}"
        case [list() | tuple(), *_]:
            return "; ".join(map(figure, value))
        case list() | tuple():
            return ", ".join(map(figure, value)) or "-"
        case dict() if value.keys() == {"certified", "of"}:
            return f"{value['certified']:,} of {value['of']:,}"
        case dict():
            return ", ".join(f"{key}: {figure(item)}" for key, item in value.items())
    return str(value)
