"""docs/log-format.md is enough to verify runs with none of our code."""

import ast
import base64
import shutil
import sys
from pathlib import Path

import msgpack
import pytest
from msgspec.structs import replace

from replaycert.certs.entries import Release, Verdict, write_entry
from tests import records
from tests.cells import EASY, GIVEN, PROMPT, gives_up
from tests.rules.asking import ROOMY, ask
from tests.verify import second_verifier
from tests.verify.forging import PASSED, SIGNER, commit, decision, forge, start
from tests.verify.second_verifier import Refused, verify

FIXTURES = Path(__file__).parents[1] / "fixtures"
UNSTEERED = "certified", "unsteered", 0
STEERED = "certified", None, 1
RUNS = {
    "v1": {
        "4c404eae": (STEERED, "committed", "green"),
        "eaaf4e7d": (UNSTEERED, "committed", "grey"),
        "67f93518": (STEERED, None, None),
        "7e83f160": (("rejected", "top1", 0), None, None),
        "1686f43c": (("abstained", "exhausted", 1), None, None),
        "ac34787d": (STEERED, "committed", "green"),
        "300226c6": (UNSTEERED, "committed", "grey"),
    },
    "v2": {
        "acf83836": (STEERED, "committed", "green"),
        "c36e885a": (UNSTEERED, None, None),
        "d2f3e190": (("rejected", "top1", 0), None, None),
        "a9049f5c": (("abstained", "exhausted", 1), None, None),
        "8a571177": (STEERED, "committed", "red dog"),
        "ce7d0d9f": (STEERED, "committed", '{ "a"\n\n\t\t:false}'),
        "cccb2c31": (UNSTEERED, "committed", " of moon yes"),
        "bbbbbbbb": (STEERED, "committed", " red dog fox green"),
        "d7fef68a": (UNSTEERED, "committed", "grey"),
        "3e789caa": (STEERED, "committed", " red dog fox green"),
    },
}
each_version = pytest.mark.parametrize("version", RUNS)


def key_of(version):
    return (FIXTURES / version / "log.key").read_text()


def derived(folder, key):
    return {
        run_id[:8]: (
            (run["decision"]["status"], run["decision"]["reason"], run["decision"]["tier"]),
            run["commit"] and run["commit"]["status"],
            run["text"],
        )
        for run_id, run in verify(folder, key).items()
    }


def refusal(folder, key):
    with pytest.raises(Refused) as caught:
        verify(folder, key)
    return caught.value.args[0]


def copy_of(version, name, tmp_path):
    return shutil.copytree(FIXTURES / version / name, tmp_path / name)


def flipped(data, at):
    changed = bytearray(data)
    changed[at] ^= 1
    return bytes(changed)


def test_it_imports_nothing_of_ours():
    imported = set()
    for node in ast.walk(ast.parse(Path(second_verifier.__file__).read_text())):
        if isinstance(node, ast.Import):
            imported.update(alias.name.split(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            imported.add("" if node.level else node.module.split(".")[0])
    libraries = {"blake3", "cryptography", "jsonschema_rs", "msgpack", "numpy", "safetensors"}
    assert imported - sys.stdlib_module_names == libraries


@each_version
def test_it_derives_every_run_of_a_log(version):
    assert derived(FIXTURES / version / "export", key_of(version)) == RUNS[version]


@pytest.mark.parametrize(("version", "run"), [("v1", "4c404eae"), ("v2", "8a571177")])
def test_it_derives_the_run_of_a_one_run_export(version, run):
    assert derived(FIXTURES / version / "one-run", key_of(version)) == {run: RUNS[version][run]}


def test_it_derives_the_runs_that_are_written_today(runtime, cli, tmp_path):
    outcomes = [
        runtime.run(EASY, finders=[gives_up, "short-solve"]),
        runtime.run(GIVEN),
        runtime.run(
            {"prompt": PROMPT, "rule": {"never": ["grey"], "max_tokens": 3}}, protocol=ROOMY
        ),
        runtime.run({"prompt": PROMPT, "rule": {"one_of": ["red dog"]}}, protocol=ROOMY),
        runtime.run(
            {"prompt": PROMPT, "rule": {"one_of": ["red dog"], "max_energy": 1e-9}}, protocol=ROOMY
        ),
    ]
    key = cli("log", "export", tmp_path / "export", "--json").json["key"]
    runs = verify(tmp_path / "export", key)
    found = [(run["decision"]["reason"], run["text"]) for run in runs.values()]
    assert found == [(each.reason, each.text) for each in outcomes]
    assert [each.status for each in outcomes] == [*["committed"] * 4, "abstained"]


@pytest.mark.parametrize(
    ("rule", "says", "reason"),
    [
        ({"regex": "[a-z ]+", "max_tokens": 4}, None, "length"),
        ({"json_schema": {"type": "string", "maxLength": 3}}, None, "length"),
        ({"json_schema": {"type": "string"}}, '"grey"', "length"),
        ({"json_schema": {"type": "string", "format": "date"}}, '"2023-02-29"', "validator"),
    ],
)
def test_it_derives_an_abstention_under_a_form(rule, says, reason, runtime, cli, tmp_path):
    action = says and runtime.certify(ask(one_of=[says], max_tokens=16), protocol=ROOMY).action
    outcome = runtime.run(
        ask(**{"max_tokens": 16, "max_push": 99} | rule), action=action, protocol=ROOMY
    )
    key = cli("log", "export", tmp_path / "export", "--json").json["key"]
    derived = verify(tmp_path / "export", key)[outcome.run_id]["decision"]
    assert (derived["status"], derived["reason"]) == ("abstained", reason)


@pytest.mark.parametrize("lie", [{"energy": 0.003}, {"bf16": {}}, {"source": "offered"}])
def test_it_refuses_a_trial_that_is_misstated(lie, tmp_path):
    key = forge(tmp_path, start(), decision(trials=(replace(PASSED, **lie),)))
    assert refusal(tmp_path, key) == "verdict"


@each_version
def test_it_refuses_a_wrong_key(version):
    assert refusal(FIXTURES / version / "export", str(SIGNER.verifier)) == "signature"


@each_version
def test_it_refuses_a_flipped_bit_in_the_signature(version, tmp_path):
    folder = copy_of(version, "one-run", tmp_path)
    note, _, signature = (folder / "checkpoint").read_bytes().rpartition(b" ")
    signature = base64.b64encode(flipped(base64.b64decode(signature), 20))
    (folder / "checkpoint").write_bytes(note + b" " + signature + b"\n")
    assert refusal(folder, key_of(version)) == "signature"


@each_version
@pytest.mark.parametrize(
    ("name", "pattern", "at", "check"),
    [
        ("export", "tile/entries/*/*", 40, "tiles"),
        ("export", "tile/0/*/*", 40, "tiles"),
        ("one-run", "proofs", 80, "inclusion"),
        ("one-run", "proofs", -1, "inclusion"),
    ],
    ids=["entry", "tile", "proved entry", "proof"],
)
def test_it_refuses_a_flipped_bit_in_the_tree(version, name, pattern, at, check, tmp_path):
    folder = copy_of(version, name, tmp_path)
    [path] = folder.glob(pattern)
    path.write_bytes(flipped(path.read_bytes(), at))
    assert refusal(folder, key_of(version)) == check


@each_version
def test_it_refuses_a_flipped_bit_in_any_blob_of_a_run(version, tmp_path):
    folder = copy_of(version, "one-run", tmp_path)
    checks = set()
    for path in folder.glob("blobs/*/*"):
        data = path.read_bytes()
        path.write_bytes(flipped(data, -1))
        checks.add(refusal(folder, key_of(version)))
        path.write_bytes(data)
    assert checks == {"v1": {"blob", "action"}, "v2": {"blob"}}[version]


def test_it_refuses_the_tiles_of_another_log(tmp_path):
    key = forge(tmp_path / "signed", start(), decision())
    forge(tmp_path / "other", start(), decision(step=2))
    shutil.copy(tmp_path / "signed" / "checkpoint", tmp_path / "other")
    assert refusal(tmp_path / "other", key) == "root"


def test_it_accepts_a_signed_log_whose_verdicts_follow(tmp_path):
    key = forge(tmp_path, start(), decision(), commit())
    assert derived(tmp_path, key) == {"aaaaaaaa": (STEERED, "committed", "a")}


@pytest.mark.parametrize(
    ("numbers", "gate"),
    [
        ({"scores": ()}, "finite"),
        ({"scores": (-2.0, -1.0)}, "top1"),
        ({"scores": (-1.0, -1.1)}, "margin"),
        ({"unsteered": (-1.0, -2.0)}, "effect_peak"),
        ({"leads": (0.1,)}, "emits"),
        ({"ending": None}, "emits"),
    ],
)
def test_it_refuses_a_verdict_that_does_not_follow_from_its_numbers(numbers, gate, tmp_path):
    events = records.restored(), records.trial(0, "supplied", **numbers)
    key = forge(tmp_path / "true", start(), decision(*events, verdict=Verdict("rejected", gate)))
    assert derived(tmp_path / "true", key) == {"aaaaaaaa": (("rejected", gate, 0), None, None)}

    certified = Verdict("certified", None, 0, records.CERTIFIED.action)
    forge(tmp_path / "false", start(), decision(*events, verdict=certified))
    assert refusal(tmp_path / "false", key) == "verdict"


@pytest.mark.parametrize(
    ("commits", "check"),
    [
        ([commit([records.final(leads=(1.5,))])], "verdict"),
        ([commit(release=Release(records.SUBJECT.salt, "b", "", ()))], "release"),
        ([commit(), commit(step=3)], "commit_once"),
    ],
)
def test_it_refuses_a_commit_that_does_not_follow(commits, check, tmp_path):
    assert refusal(tmp_path, forge(tmp_path, start(), decision(), *commits)) == check


def test_it_refuses_an_integer_that_is_not_in_its_shortest_form(tmp_path):
    def padded_start(batch):
        step = msgpack.packb("step")
        return write_entry(start()(batch)).replace(step + b"\0", step + b"\xcc\0")

    assert refusal(tmp_path, forge(tmp_path, padded_start)) == "encoding"


def test_it_refuses_keys_that_are_out_of_order(tmp_path):
    def reversed_start(batch):
        entry = msgpack.unpackb(write_entry(start()(batch)))
        return msgpack.packb(dict(reversed(entry.items())))

    assert refusal(tmp_path, forge(tmp_path, reversed_start)) == "encoding"
