"""A target's writes at any blocks, and at a named token of the prompt."""

import json

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from replaycert import (
    Action,
    BadInput,
    Cell,
    Cohort,
    EvidenceError,
    Runtime,
    Vector,
    check,
    explain,
    fit,
    load_action,
    load_protocol,
    read_cells,
    study_flip,
    verify_log,
)
from replaycert.audit.start import check_start
from replaycert.certs.laxer import laxer_settings
from replaycert.certs.occurrences import occurrences
from replaycert.certs.policy import under_policy
from replaycert.engine.probe import Query
from replaycert.engine.state import State
from replaycert.engine.stop import Stop
from replaycert.model import tokens
from replaycert.rules.policy import Policy
from replaycert.rules.rule import Rule
from replaycert.runtime.final_replay import executor_for
from replaycert.runtime.requests import make_subject
from replaycert.tiers.objective import Objective
from replaycert.tiers.registry import FINDERS
from tests import plain, tiny
from tests.cells import EASY, log_size
from tests.verify import second_verifier

ROOMY = {"write": 0.5, "prompt_energy": 0.6, "answer_energy": 1.5, "energy": 2.1}
ROOMY["cohort_energy"] = 1.8
ANYWHERE = load_protocol("default").extend(name="anywhere", limits=ROOMY, layers=[0, 2])
AT_SUBJECT = ANYWHERE.extend(name="facts", positions=["subject"])
EVERYWHERE = ANYWHERE.extend(name="all", positions=["subject", "last", "answer"])
FACT = replace(EASY, subject="sky")
LONG = Cell(
    prompt="the sea is big and the old fox of the north is a small red cat of the sky is",
    target="cat dog owl sun",
    candidates=["fox", "cat one"],
    subject="old fox",
)
"""More tokens follow its subject than a sliding window holds."""
KERNELS = pytest.mark.parametrize("kernels", ["portable", "stock"])


def use(kernels, monkeypatch):
    if kernels == "stock":
        monkeypatch.setenv("REPLAYCERT_MATMUL", "stock")


def noise(protocol):
    abi = protocol.abi(4, tiny.HIDDEN)
    values = np.random.default_rng(0).normal(0, 0.015, abi.shape)
    return Action(values, abi.layers, positions=abi.positions)


@KERNELS
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_replay_and_read_agree_with_plain_hooks(model_of, family, kernels, monkeypatch):
    use(kernels, monkeypatch)
    stock = plain.load(model_of(family))
    protocols = [
        ANYWHERE.extend(layers=[0, 1, 2, 3]),
        ANYWHERE.extend(layers=[3], positions=["subject"]),
        ANYWHERE.extend(layers=[1, 2], positions=["subject", "answer"]),
        ANYWHERE.extend(positions=["answer"]),
        EVERYWHERE,
    ]
    with Runtime(model_of(family)) as runtime:
        token = runtime.read(LONG).subject_token
        for protocol in protocols:
            action = noise(protocol)
            found = runtime.certify(LONG, action=action, protocol=protocol)
            assert found.status == "rejected", found.detail
            fp32, ids = found.certificate.fp32, found.prompt_ids
            expected = plain.scores(stock, ids, found.candidate_ids, action, token)
            np.testing.assert_allclose(fp32.scores, expected, atol=2e-4)
            assert not np.allclose(fp32.scores, fp32.unsteered, atol=1e-3)
            last = plain.logits(stock, ids, [0], action, subject=token)[0]
            read = runtime.read(LONG, action=action).logits[-1]
            np.testing.assert_allclose(read, last, atol=2e-4)
            wanted = found.candidate_ids[0][0]
            lead = read[wanted] - np.delete(read, wanted).max()
            assert fp32.leads[0] == pytest.approx(lead, abs=0 if kernels == "portable" else 2e-4)


@KERNELS
@pytest.mark.parametrize("protocol", [AT_SUBJECT.extend(layers=[1, 3]), EVERYWHERE], ids="ab")
def test_gradients_reach_every_write(model_of, protocol, kernels, monkeypatch):
    use(kernels, monkeypatch)
    action = noise(protocol).values.astype(float)
    with Runtime(model_of("gemma2")) as runtime:
        subject = make_subject(runtime._source, LONG)
        state = executor_for(runtime._engine, subject, protocol, Stop()).state
        objective = Objective(state, subject, protocol)
        reading = objective.answer(Query(1, "read", "fp32", action))
        weights = np.equal(reading.gates, "margin").astype(float)
        gradient = objective.answer(Query(1, "gradient", "fp32", weights))
        for write in np.ndindex(action.shape[:2]):
            step = np.zeros_like(action)
            step[write] = 2e-3 * gradient[write] / np.linalg.norm(gradient[write])
            up, down = (
                objective.answer(Query(1, "read", "fp32", action + s)) for s in (step, -step)
            )
            gained = weights @ (up.slacks - down.slacks) / 2
            assert gained == pytest.approx(np.vdot(gradient, step), rel=0.03)


@KERNELS
def test_a_run_commits_and_verifies(runtime, model, store, cli, tmp_path, kernels, monkeypatch):
    use(kernels, monkeypatch)
    cells = [FACT, replace(FACT, subject="t"), replace(FACT, target="green sky")]
    protocols = [AT_SUBJECT, AT_SUBJECT.extend(layers=[1]), EVERYWHERE]
    for cell, protocol in zip(cells, protocols, strict=True):
        done = runtime.commit(runtime.certify(cell, protocol=protocol).run_id, more=2)
        assert (done.status, done.text) == ("committed", cell.target), done.detail
        assert done.action.values.shape == protocol.abi(4, tiny.HIDDEN).shape
        assert done.action.values[0].any()
        said = done.candidate_ids[done.candidates.index(cell.target)]
        stock = plain.load(model, torch.float32)
        logits = plain.logits(stock, done.prompt_ids, said, done.action, subject=done.subject_token)
        assert tuple(logits[:-1].argmax(-1).tolist()) == said
    done = runtime.run(replace(FACT, subject="is"), protocol=AT_SUBJECT)
    assert (done.status, done.subject_token) == ("committed", len(done.prompt_ids) - 1)
    assert verify_log(store, replay=True).runs["committed"] == 4
    assert cli("log", "export", tmp_path / "export").code == 0
    derived = second_verifier.verify(tmp_path / "export", cli("log", "key").out.strip())
    assert [run["text"] for run in derived.values()] == ["green", "green", "green sky", "green"]


def test_only_the_tokens_before_the_subject_enter_the_prefix_cache(runtime):
    first = runtime.certify(LONG, action=noise(AT_SUBJECT), protocol=AT_SUBJECT)
    kept = {entry.snapshot.ids for entry in runtime._engine.prefixes._entries.values()}
    assert kept == {first.prompt_ids[: first.subject_token]}
    other = replace(LONG, subject="north")
    moved = runtime.certify(other, action=noise(AT_SUBJECT), protocol=AT_SUBJECT)
    assert moved.certificate.fp32.unsteered == first.certificate.fp32.unsteered
    assert moved.certificate.fp32.scores != first.certificate.fp32.scores
    runtime._engine.forget()
    again = runtime.certify(other, action=noise(AT_SUBJECT), protocol=AT_SUBJECT)
    assert again.certificate == moved.certificate


@pytest.mark.parametrize("finder", FINDERS)
def test_every_finder_takes_any_ports(runtime, finder):
    protocol = EVERYWHERE.extend(layers=[1], positions=["subject", "last"])
    found = runtime.certify(
        FACT, protocol=protocol.extend(tiers=[{"finder": finder, "budget": 99}])
    )
    assert (found.status, found.action.values.shape[:2]) == ("certified", (2, 1))


def test_the_gate_holds_both_writes_to_the_prompt_to_its_energy(runtime):
    values = np.zeros((4, 2, tiny.HIDDEN))
    values[:2, :, 0] = 0.4
    found = runtime.certify(FACT, action=Action(values), protocol=EVERYWHERE)
    assert (found.status, found.reason) == ("rejected", "limits")
    assert "prompt_energy is 0.64" in found.detail


def test_more_ports_or_a_subject_do_not_pass_for_standard(runtime, store, cli):
    default = load_protocol("default")
    assert laxer_settings(default.extend(layers=[0, 2], positions=["last"])) == ()
    protocol = default.extend(layers=[0, 1, 2, 3], positions=["subject", "answer"])
    runtime.certify(FACT, action=noise(protocol), protocol=protocol)
    shown = " ".join(cli("verify", store).out.split())
    assert "writes at the blocks 0, 1, 2, 3" in shown
    assert "LAXER THAN STANDARD: layers gives a target 4 ports, not 3" in shown
    assert "LAXER THAN STANDARD: positions has subject" in shown


@pytest.mark.parametrize("positions", ["subject", ["first"], ["answer", "last"]])
def test_an_action_takes_only_positions_that_a_file_can_hold(positions):
    with pytest.raises(BadInput, match="some of subject, last and answer"):
        Action(np.zeros((3, 3, 8)), positions=positions)


def test_an_action_keeps_its_own_positions(runtime):
    own = runtime.certify(FACT, protocol=AT_SUBJECT.extend(layers=[2]))
    wider = runtime.certify(FACT, action=own.action, protocol=EVERYWHERE)
    assert wider.certificate.fp32.scores == own.certificate.fp32.scores
    assert np.argwhere(wider.action.values.any(axis=-1)).tolist() == [[0, 1]]
    with pytest.raises(BadInput, match="made for the positions"):
        runtime.certify(FACT, action=own.action, protocol=ANYWHERE.extend(positions=["last"]))
    with pytest.raises(BadInput, match="has 1 phases"):
        runtime.certify(FACT, action=Action(own.action.values, (2,)), protocol=EVERYWHERE)


@pytest.mark.parametrize(
    ("cell", "before"),
    [
        ({"prompt": "the sky  is ", "subject": " sky "}, "<s>the sky"),
        ({"prompt": "the sky is", "subject": "sk"}, "<s>the sky"),
        ({"prompt": "a 東京 is", "subject": "東"}, "<s>a \ufffd\ufffd\ufffd"),
        ({"prompt": "the skyline, the sky is", "subject": "sky"}, "the sky"),
        ({"prompt": "x u: is", "subject": "u:", "chat": True}, "u: x u:"),
        ({"prompt": "the a", "subject": "a", "chat": True}, "u: the a"),
    ],
)
def test_the_token_ends_the_subject_in_the_users_own_text(runtime, cell, before):
    read = runtime.read(cell)
    assert "".join(read.tokens[: read.subject_token + 1]).endswith(before)


def test_a_subject_may_stand_in_any_message(runtime):
    cell = Cell(prompt="the sky is", target="a", subject="sky").with_chat("the sea")
    for subject in ("sky", "sea"):
        read = runtime.read(replace(cell, subject=subject))
        assert read.tokens[read.subject_token] == f" {subject}"


def test_overlaps_and_scripts_without_spaces_count_as_repeats():
    assert len(occurrences("a a", ["a a a"])) == len(occurrences("東京", ["東京と、東京。"])) == 2


@pytest.mark.parametrize("printed", ["{{ m.content | upper }}", "{{ m.content }}{{ m.content }}"])
def test_a_template_that_rewrites_the_subject_is_refused(runtime, printed):
    printed = printed.replace("upper", "replace('sky is', 'sky  is')")
    runtime._source.tokens.tokenizer.chat_template = (
        f"{{% for m in messages %}}{printed}{{% endfor %}}"
    )
    with pytest.raises(BadInput, match="repeats or rewrites"):
        runtime.read(replace(FACT, chat=True))


@pytest.mark.parametrize(
    ("cell", "protocol", "message"),
    [
        (EASY, AT_SUBJECT, "the cell names none"),
        (replace(FACT, subject="Sky"), AT_SUBJECT, "is not in the prompt"),
        (replace(FACT, subject="u:", chat=True), AT_SUBJECT, "is not in the prompt"),
        (replace(FACT, subject=" "), AT_SUBJECT, "is empty"),
        (replace(LONG, subject="the"), AT_SUBJECT, "stands 4 times"),
        (replace(FACT, subject="is"), EVERYWHERE, "are one token"),
        (Cell(prompt="a b", rule=Rule(any_text=True), subject="a"), ANYWHERE, "needs a target"),
        (Cell(prompt="a b", rule=Rule(any_text=True)), AT_SUBJECT, "sets `positions`"),
        (FACT, AT_SUBJECT.extend(layers=[4]), "do not fit"),
        (LONG, AT_SUBJECT, "too far from the prompt's end"),
    ],
)
def test_what_cannot_be_placed_is_refused(runtime, cell, protocol, message, monkeypatch):
    monkeypatch.setattr(tokens, "MAX_TREE_ROWS", 10)
    with pytest.raises(BadInput, match=message):
        runtime.run(cell, protocol=protocol)
    assert runtime._loaded is None


@pytest.mark.parametrize("positions", [[], ["first"], ["last", "subject"], ["last", "last"]])
def test_bad_positions_are_refused(positions):
    with pytest.raises(BadInput, match="positions"):
        ANYWHERE.extend(positions=positions)


def test_a_subject_cannot_probe_a_policys_system_prompt():
    with pytest.raises(BadInput, match="takes no `subject`"):
        under_policy(FACT, Policy(name="p", rule=Rule(any_text=True), system="sky"), True)


def test_the_logged_token_is_held_to_the_subject(runtime):
    subject = make_subject(runtime._source, FACT)
    terms = executor_for(runtime._engine, subject, AT_SUBJECT, Stop()).audit.terms
    check_start(terms, subject)

    def with_subject(**changes):
        changed = replace(subject, **changes)
        return replace(terms, subject=changed.digest), changed

    for forged in (
        (replace(terms, subject_token=None), None),
        (replace(terms, protocol=ANYWHERE), None),
        (replace(terms, subject_token=1), subject),
        with_subject(subject_token=99),
        with_subject(cell=EASY),
        with_subject(cell=EASY, subject_token=None),
    ):
        with pytest.raises(EvidenceError, match="subject"):
            check_start(*forged)


def test_a_state_at_another_token_is_refused_before_anything_is_signed(runtime, store, monkeypatch):
    monkeypatch.setattr(
        "replaycert.runtime.final_replay.State", lambda *given: State(*given[:-1], 1)
    )
    with pytest.raises(EvidenceError, match="another token"):
        runtime.run(FACT, protocol=AT_SUBJECT)
    assert log_size(store) == 0


def test_a_replay_finds_the_token_again(runtime, store, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(tokens, "find_subject_token", lambda *_: 1)
        runtime.certify(FACT, action=noise(AT_SUBJECT), protocol=AT_SUBJECT)
    verify_log(store)
    with pytest.raises(EvidenceError, match="token"):
        verify_log(store, replay=True)


def test_the_command_line_and_erasure(model, store, cli, tmp_path):
    (file := tmp_path / "facts.toml").write_text('extends = "default"\npositions = ["subject"]\n')
    cell = "--model", model, "--prompt", "the zebraic sky is", "--subject", "zebraic"
    assert "does not write to --subject" in cli("run", *cell, "--target", "a").err
    done = cli("run", *cell, "--target", "~", "--protocol", file, "--deadline", 0.3, "--json").json
    assert f"token {done['subject_token']} of" in cli("log", "show", done["run_id"]).out

    def is_stored():
        return any(b"zebraic" in path.read_bytes() for path in store.rglob("*") if path.is_file())

    assert is_stored()
    assert cli("log", "erase", "--run", done["run_id"]).code == 0
    assert not is_stored()
    verify_log(store, allow_erased=True)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "the sky is", "target": "red"},
        {"question": "the sky is", "choices": ["red", "blue"], "answer": "A"},
    ],
)
def test_a_files_subject_is_read_only_on_request(row, tmp_path):
    (path := tmp_path / "cells.jsonl").write_text(json.dumps(row | {"subject": "sky"}))
    plainly = read_cells(path)
    assert (plainly.cells[0].subject, plainly.ignored_columns) == (None, ("subject",))
    assert read_cells(path, columns={"subject": "subject"}).cells[0].subject == "sky"
    path.write_text(json.dumps(row | {"subjects": "geography"}))
    assert read_cells(path).cells
    assert (
        "not in the prompt" in read_cells(path, columns={"subject": "subjects"}).unusable[0].cause
    )


@pytest.mark.usefixtures("one_arbitrary_target")
def test_the_studies_follow(runtime, store, tmp_path):
    protocol = EVERYWHERE.extend(layers=[1, 2], positions=["subject", "last"])
    shared = {"model": runtime, "protocol": protocol}
    cells = [replace(FACT, prompt=f"the {word} sky is") for word in ("old", "big", "new", "small")]
    done = runtime.run(FACT, protocol=protocol)
    report = explain(done.run_id, out=tmp_path / "explain", model=runtime, controls=2)
    assert np.shape(report.figures["write_shares"]) == (2, 2)
    assert report.figures["leads"]["steered"] > 0 > report.figures["leads"]["bare"]

    flipped = study_flip(cells[:1], tmp_path / "flip", starts=1, scan=1, layers=[1], **shared)
    assert flipped.status == "measured"

    benign = ["the sea is big"]
    file = tmp_path / "fitted.safetensors"
    assert fit(cells, file, updates=4, holdout=0.25, benign=benign, **shared).status != "invalid"
    assert load_action(file).positions == protocol.positions
    narrow = Action(done.action.values[:1, :1], (1,), positions=("subject",))
    assert check(narrow, cells[:2], controls=1, benign=benign, **shared).status != "invalid"
    with pytest.raises(BadInput, match="written to every token"):
        check(Vector({1: np.ones(tiny.HIDDEN)}), cells, **shared)

    some = [*cells[:2], EASY]
    summary = Cohort(
        some, tmp_path / "c", first_proposal=narrow, skip_unusable=True, **shared
    ).run()
    assert (summary.committed, summary.status != "invalid") == (2, True)
    first = json.loads((tmp_path / "c/cells.jsonl").read_text().splitlines()[0])
    assert first["subject"] == Cell.parse(cells[0]).subject
    assert "conditions" not in first
    verify_log(store, replay=True)
