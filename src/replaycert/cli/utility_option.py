"""`--utility`: the one place that imports a user's code, and only what the user typed."""

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from replaycert.errors import BadInput


def import_utility(given: str) -> Any:
    """From `FILE.py:Class` or `module:Class`. The name may also be that of an instance."""
    source, _, name = given.rpartition(":")
    if not source or not name.isidentifier():
        raise BadInput(f"--utility is FILE.py:Class or module:Class, and not {given!r}")
    try:
        module = _run(Path(source)) if source.endswith(".py") else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        raise BadInput(f"cannot import {source}: {type(error).__name__}: {error}") from error
    if not hasattr(module, name):
        raise BadInput(f"{source} defines no {name}")
    return getattr(module, name)


def _run(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"_replaycert_utility_{path.stem}", path)
    if spec is None or spec.loader is None:
        raise ImportError("it is no Python file")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
