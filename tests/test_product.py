"""What users rely on: the public names, the help, the docs' examples and the wheel."""

import os
import re
import shlex
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import click
import pytest

import replaycert
from replaycert.cli.main import replaycert as root
from tests.commands import every_command

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PUBLIC = """Action Activations BadInput Cell Certificate Client Cohort Condition Criteria Emit
EvidenceError Job Observed Outcome P3C Piece Probe Protocol ReplayCertError Rule Runtime Sampling
Search Select Standard StoreError Stream StudyReport Summary Unavailable Utility Vector check
explain fit generate load_action load_intervention load_protocol read_cells report_cohort
save_action save_intervention study_flip study_offset verify_log verify_receipt"""


def snippets(language, pages=PAGES):
    pattern = re.compile(rf"^```{language}\n(.*?)^```", re.DOTALL | re.MULTILINE)
    return [snippet for page in pages for snippet in pattern.findall(page.read_text("utf-8"))]


def commands():
    return [command for _, command in every_command()]


def test_the_public_names_are_these_and_are_documented():
    assert replaycert.__all__ == PUBLIC.split()
    listed = (ROOT / "docs/usage.md").read_text("utf-8")
    for name in replaycert.__all__:
        assert getattr(replaycert, name) is not None
        assert re.search(rf"^\| [^|]*`{name}[`(]", listed, re.MULTILINE), name


def test_every_help_has_an_example():
    assert [each.name for each in commands() if "Example:\n" not in each.help] == []


def test_every_command_line_in_the_docs_and_the_help_parses(monkeypatch):
    for command in commands():
        monkeypatch.setattr(command, "callback", None)
    text = "\n".join([*snippets("sh"), *(each.help for each in commands())]).replace("\\\n", "")
    lines = re.findall(r"^\s*(?:bin/)?replaycert (.+?)(?= 2?>| &|$)", text, re.MULTILINE)
    assert len(lines) > 30
    for line in lines:
        try:
            root.main(shlex.split(line), standalone_mode=False)
        except click.UsageError as error:
            pytest.fail(f"{line}: {error}")


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / (file or page.name)
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


@pytest.mark.real_model
@pytest.mark.parametrize("snippet", snippets("python"), ids=lambda text: text.split("\n")[0])
def test_the_python_in_the_docs_runs(snippet, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(snippet, {})
    beginnings = "committed", "replies:", "pass", "('The', ' capital', ' of', ' France', ' is') (5,"
    assert capsys.readouterr().out.startswith(beginnings)


@pytest.mark.real_model
def test_the_wheel_from_the_sdist_runs_the_readmes_command(tmp_path):
    def build(target, source):
        command = sys.executable, "-m", "hatchling", "build", "-t", target, "-d", tmp_path / target
        subprocess.run(command, cwd=source, check=True)
        return next((tmp_path / target).iterdir())

    with tarfile.open(build("sdist", ROOT)) as sdist:
        sdist.extractall(tmp_path / "source", filter="data")
    folders = {path.name for path in tmp_path.glob("source/*/*") if path.is_dir()}
    assert folders == {"docs", "examples", "src"}
    with zipfile.ZipFile(build("wheel", next((tmp_path / "source").iterdir()))) as wheel:
        wheel.extractall(site := tmp_path / "site")
    for data in (
        "py.typed",
        "__init__.pyi",
        "protocols/p3c/p3c.toml",
        "report/templates/study.html",
    ):
        assert (site / "replaycert" / data).exists()

    arguments = shlex.split(snippets("sh", PAGES[:1])[0].split("\n")[0])[1:]
    arguments += "--model", "HuggingFaceTB/SmolLM2-135M-Instruct", "--max-tokens", "16"
    script = "import replaycert.cli.main as m; print(m.__file__); m.main()"
    printed = subprocess.check_output(
        [sys.executable, "-c", script, *arguments],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(site)},
        text=True,
    )
    assert printed.startswith(str(site))
    assert "\ncommitted" in printed


def test_every_file_that_the_architecture_names_exists():
    text = (ROOT / "docs/architecture.md").read_text("utf-8")
    named = set(re.findall(r"`((?!tests/)[a-z_/]+/[a-z_\d]+\.py)`", text))
    assert len(named) > 30
    assert [name for name in named if not (ROOT / "src/replaycert" / name).exists()] == []
