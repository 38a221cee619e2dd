import os
import shutil
import subprocess
import sys
from contextlib import closing
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from replaycert import EvidenceError, verify_log
from replaycert.audit.ledger import Ledger
from tests import records
from tests.cells import EASY, gives_up, logged

ROOT = Path(__file__).parents[2]


def files(folder):
    return [path for path in sorted(folder.rglob("*")) if path.is_file()]


@pytest.fixture
def key(ledger):
    return str(ledger.store.verifier())


@pytest.fixture(params=["whole", "one run", "redacted"])
def exported(request, ledger, cli, tmp_path):
    run_id = records.committed(ledger)
    ledger.start(records.TERMS, records.SUBJECT).decide("deadline")
    flags = {"whole": [], "one run": ["--run", run_id], "redacted": ["--redact"]}[request.param]
    assert cli("log", "export", tmp_path / "export", *flags).code == 0
    return tmp_path / "export", request.param == "redacted"


@pytest.mark.slow
def test_flipping_any_byte_fails(exported, key):
    folder, redacted = exported
    assert verify_log(folder, key=key, allow_redacted=redacted).runs["committed"] == 1
    for path in files(folder):
        whole = path.read_bytes()
        for at in range(len(whole)):
            path.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :])
            with pytest.raises(EvidenceError):
                verify_log(folder, key=key, allow_redacted=redacted)
        path.write_bytes(whole)


def test_removing_truncating_extending_or_inflating_any_file_exits_4(exported, key, cli):
    folder, redacted = exported
    verify = "verify", folder, "--key", key, *["--allow-redacted"] * redacted
    for path in files(folder):
        whole = path.read_bytes()
        for size in (len(whole) + 1, len(whole) - 1, len(whole) // 2, 0, 2**36):
            os.truncate(path, size)
            assert cli(*verify).code == 4, (path, size)
        path.unlink()
        assert cli(*verify).code == 4, path
        os.mkfifo(path)
        assert cli(*verify).code == 4, path
        path.unlink()
        path.write_bytes(whole)
    assert cli(*verify).code == 0


def test_an_export_needs_the_right_key(exported, cli, tmp_path):
    with closing(Ledger(tmp_path / "other")) as other:
        done = cli("verify", exported[0], "--key", other.store.verifier(), "--json")
    assert (done.code, done.json["check"]) == (4, "signature")
    assert "needs --key" in cli("verify", exported[0]).err
    assert cli("verify", exported[0], "--key", "nonsense").code == 2


def test_redaction_withholds_all_text_and_must_be_allowed(runtime, cli, tmp_path):
    first, second = runtime.run(EASY, more=4), runtime.run(EASY, more=4)
    key = cli("log", "key").out
    cli("log", "export", tmp_path / "open")
    cli("log", "export", tmp_path / "shut", "--redact")
    for secret in (EASY.prompt, "green", first.continuation):
        for name, holds in (("open", True), ("shut", False)):
            everything = b"".join(path.read_bytes() for path in files(tmp_path / name))
            assert (secret.encode() in everything) == holds
    assert cli("verify", tmp_path / "shut", "--key", key).code == 4
    done = cli("verify", tmp_path / "shut", "--key", key, "--allow-redacted")
    assert (done.code, "withheld" in done.out) == (0, True)
    # The same prompt gives other digests each time, so a guess cannot be tested against them.
    (one, events), (other, other_events) = (
        logged(tmp_path / "store", o.run_id) for o in (first, second)
    )
    assert one[0].terms.subject != other[0].terms.subject
    assert one[-1].release != other[-1].release
    assert events[0].original != other_events[0].original


def test_since_catches_truncation_and_rewriting(ledger, store, cli, tmp_path):
    records.committed(ledger)
    fork = shutil.copytree(store, tmp_path / "fork")
    early = tmp_path / "early"
    early.write_text(cli("log", "checkpoint").out, "utf-8-sig", newline="\r\n")
    records.committed(ledger)
    (late := tmp_path / "late").write_text(cli("log", "checkpoint").out)
    assert [cli("verify", store, "--since", file).code for file in (early, late)] == [0, 0]
    assert "truncated" in cli("verify", fork, "--since", late).err
    with records.on_another_machine(), closing(Ledger(fork)) as rewriter:
        records.committed(rewriter)
        records.committed(rewriter)
    assert cli("verify", fork, "--since", early).code == 0
    done = cli("verify", fork, "--since", late)
    assert (done.code, "rewritten" in done.err) == (4, True)


def test_an_export_never_overwrites(exported, cli):
    assert "not empty" in cli("log", "export", exported[0]).err


def test_list_and_show(runtime, cli):
    outcome = runtime.run(EASY, finders=[gives_up, "short-solve"])
    job = runtime.start(EASY)
    rows = cli("log", "list", "--json").json["runs"]
    assert [(r["run_id"], r["status"]) for r in rows] == [
        (outcome.run_id, "committed"),
        (job.run_id, "open"),
    ]
    assert cli("log", "list", "--limit", 1).out.startswith(job.run_id)
    shown = cli("log", "show", outcome.run_id, "--json").json
    assert shown.items() >= outcome.to_dict().items()
    assert [proposal["failed"] for proposal in shown["proposals"]] == ["top1", None]
    assert "missed top1" in cli("log", "show", outcome.run_id).out
    assert "no verdict yet" in cli("log", "show", job.run_id).out


def test_the_auditors_requirements_are_enough_and_bring_no_torch(exported, key, tmp_path):
    lines = (ROOT / "requirements-verify.txt").read_text().splitlines()
    wanted, packages = [Requirement(line) for line in lines if line[0] != "#"], tmp_path / "site"
    packages.mkdir()
    for requirement in wanted:
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            installed = metadata.distribution(requirement.name)
            wanted += map(Requirement, installed.requires or [])
            for top in {file.parts[0] for file in installed.files} - {"..", "__pycache__"}:
                if not (packages / top).exists():
                    (packages / top).symlink_to(installed.locate_file(top))
    assert not (packages / "torch").exists()

    def run(*arguments):
        command = [sys.executable, "-S", "-c", "from replaycert.cli.main import main; main()"]
        environment = {"PYTHONPATH": f"{packages}:{ROOT / 'src'}"}
        return subprocess.run([*command, *arguments], env=environment, capture_output=True)

    assert run("verify", exported[0], "--key", key, "--allow-redacted").returncode == 0
    refused = run("verify", exported[0], "--key", key, "--replay")
    assert (refused.returncode, b"needs the full install" in refused.stderr) == (2, True)
    if not exported[1]:
        return
    reading = "--store", exported[0], "--key", key
    listed = run("log", "list", *reading, "--hardest")
    assert b"energy 0.004 " in listed.stdout, listed.stderr
    assert run("log", "show", listed.stdout[:32], *reading).returncode == 0
    assert run("log", "report", *reading, "--out", tmp_path / "page.html").returncode == 0
