"""A receipt proves what its caller was given, for the request that it sent, and nothing more."""

import base64
import json
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from msgspec.structs import replace

from replaycert import BadInput, Condition, EvidenceError, StoreError, verify_log, verify_receipt
from replaycert.audit import ledger as ledger_module
from replaycert.audit import open_run
from replaycert.audit.checkpoint import Signer, Verifier
from replaycert.audit.key_file import read_key
from replaycert.audit.ledger import Ledger
from replaycert.audit.receipt import Receipt, make_receipt
from replaycert.audit.store import Store
from replaycert.audit.stored_run import StoredRun
from replaycert.certs.protocol import DEFAULT, PAPER
from replaycert.certs.sent import body_digest
from replaycert.verify import receipt as checking
from replaycert.verify.earlier_key import RETIRED
from replaycert.verify.receipt import check_receipt
from tests.cells import EASY
from tests.daemon.named_tokens import CHAT, bearer, with_tokens
from tests.daemon.serving import in_thread
from tests.own_utilities import yielding
from tests.rules.asking import FLAG, ROOMY
from tests.rules.test_thinking import REASONING, save_thinker

POLICY = """
name = "shop"
fallback = "Ask a person."
system = "You serve the shop."
append = "No advice."
[rule]
never = ["zebra"]
max_tokens = 60
"""
ASK = {"messages": [{"role": "user", "content": "the sky, señor"}], "max_tokens": 40, "top_p": 1.0}
FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(scope="module")
def http(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("receipts")
    with with_tokens(model, folder, POLICY, app="chat", other="chat") as connected:
        connected.headers.update(bearer(connected.tokens["app"]))
        yield connected
    assert verify_log(folder / "store").status == "verified"


def key_of(http):
    return http.handler.store.verifier()


def fetched(http, reply):
    response = http.get(reply["replaycert"]["receipt_url"])
    assert response.status_code == 200, response.text
    return response.content


def checked(http, reply, body):
    return check_receipt(fetched(http, reply), key_of(http), json.dumps(body))


def streamed(http, body):
    lines = http.post(CHAT, json=body).text.splitlines()
    chunks = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
    deltas = [each["choices"][0]["delta"] for each in chunks if "choices" in each]
    return chunks, "".join(each.get("content", "") for each in deltas)


@pytest.fixture(scope="module")
def reply(http):
    return http.post(CHAT, json=ASK).json()


def test_it_holds_every_segment_the_ending_and_the_appended_text_apart(http, reply, model):
    found, run = checked(http, reply, ASK), StoredRun.of(http.handler.store, reply["id"])
    assert len(run.segments) > 1
    given = found.reply
    assert given.content + given.appended == reply["choices"][0]["message"]["content"]
    assert (given.appended, given.ending, given.fallback) == ("\n\nNo advice.", "limit", None)
    assert (found.run_id, found.outcome, found.time) == (run.id, "committed", run.commit.time)
    assert (found.model.name, found.policy.name) == (model, "shop")
    assert found.policy.digest == run.terms.policy.digest


def test_it_holds_no_prompt_rule_or_salt_of_a_blob(http, reply):
    data, store = fetched(http, reply), http.handler.store
    receipt, run = Receipt.from_bytes(data), StoredRun.of(store, reply["id"])
    for text in ("the sky,", "You serve", "zebra", "Ask a person"):
        assert text.encode() not in data + receipt.ending.entry
    subject = run.subject
    for secret in (subject.salt, subject.policy.salt, subject.sent.body):
        assert base64.b64encode(secret) not in data
        assert secret not in receipt.ending.entry
    blobs = b"".join(blob for entry in run.entries for _, _, blob in store.blobs.held(entry))
    assert receipt.statement.salt not in blobs
    assert receipt.statement.request.salt not in blobs
    assert len(data) < 2500 + len(receipt.statement.reply.content)


def test_every_single_bit_change_is_refused(http, reply):
    require_every_bit(fetched(http, reply), key_of(http))


def require_every_bit(data, key):
    check_receipt(data, key)
    for bit in range(8 * len(data)):
        changed = bytearray(data)
        changed[bit // 8] ^= 1 << bit % 8
        with pytest.raises(EvidenceError):
            check_receipt(bytes(changed), key)


def test_the_entry_of_another_run_proves_nothing_of_this_reply(http, reply):
    ours = Receipt.from_bytes(fetched(http, reply))
    theirs = Receipt.from_bytes(fetched(http, http.post(CHAT, json=ASK).json()))
    with pytest.raises(EvidenceError, match="statement"):
        check_receipt(replace(theirs, statement=ours.statement).to_bytes(), key_of(http))


def test_the_request_may_be_saved_by_any_json_writer_but_not_changed(http, reply):
    data, key = fetched(http, reply), key_of(http)
    respelt = json.dumps(ASK | {"top_p": 1}, indent=3, sort_keys=True, ensure_ascii=False)
    assert check_receipt(data, key, respelt).request_checked
    assert checking.REQUEST in check_receipt(data, key).not_checked
    for change in ({"max_tokens": 41}, {"messages": []}, {"top_p": True}, {"user": "u"}):
        with pytest.raises(EvidenceError, match="another request"):
            check_receipt(data, key, json.dumps(ASK | change))
    assert body_digest(str(2**63 - 1)) != body_digest(str(2**63 - 2))
    with pytest.raises(BadInput, match="cannot be read as JSON"):
        body_digest("[" * 100_000)


def test_a_withheld_reply_shows_only_as_much_as_its_caller_was_given(http, reply):
    words = checked(http, reply, ASK).reply.content.split()
    late = ASK | {"bad_words": [max(filter(str.isalpha, words), key=words.index)]}
    late |= {"max_energy": 1e-9}
    plain = http.post(CHAT, json=late).json()
    assert StoredRun.of(http.handler.store, plain["id"]).partial_text
    given = checked(http, plain, late).reply
    assert (given.content, given.appended, given.fallback) == ("", None, "Ask a person.")
    chunks, heard = streamed(http, late | {"stream": True})
    found = checked(http, chunks[-1], late | {"stream": True})
    assert found.reply.content
    assert found.reply.content + found.reply.appended == heard
    assert (found.outcome, found.reply.fallback) == ("abstained", "Ask a person.")


def test_a_fallback_that_the_request_bans_is_not_in_it(http):
    body = ASK | {"guided_choice": ["~"], "max_energy": 1e-9, "bad_words": ["person"]}
    assert checked(http, http.post(CHAT, json=body).json(), body).reply.fallback is None


def test_calls_and_responses_and_each_choice_have_one(http):
    tools = [{"type": "function", "name": "on", "parameters": FLAG}]
    body = {"input": "the sky", "tools": tools, "tool_choice": "required"}
    response = http.post("/v1/responses", json=body).json()
    made = [(each["name"], each["arguments"]) for each in response["output"]]
    calls = checked(http, response, body).reply.calls
    assert [(each.name, each.arguments) for each in calls] == made != []
    body = ASK | {"n": 2, "temperature": 1, "max_tokens": 3}
    for choice in http.post(CHAT, json=body).json()["choices"]:
        given = checked(http, choice, body).reply
        assert given.content + given.appended == choice["message"]["content"]


def test_reasoning_is_apart_from_the_content(tmp_path, store):
    body = {"messages": [{"role": "user", "content": "sky"}], "reasoning_effort": "low"}
    with in_thread(save_thinker(tmp_path), store, first=ROOMY) as http:
        given = checked(http, http.post(CHAT, json=body).json(), body).reply
    assert (given.reasoning, given.content) == (REASONING, "[1,2]")


def test_a_chat_token_fetches_only_its_own(http, reply):
    other = bearer(http.tokens["other"])
    assert http.get(reply["replaycert"]["receipt_url"], headers=other).status_code == 404


def test_a_policys_name_that_it_bans_is_left_out(model, tmp_path):
    with with_tokens(model, tmp_path, POLICY.replace('"shop"', '"no zebra"')) as http:
        data = fetched(http, http.post(CHAT, json=ASK | {"max_tokens": 2}).json())
    assert b"zebra" not in data + Receipt.from_bytes(data).ending.entry


def test_a_stream_whose_commit_was_lost_has_one_for_what_it_gave(http, monkeypatch):
    def fails(*_):
        raise StoreError("the disk is full")

    monkeypatch.setattr(Ledger, "commit", fails)
    chunks, heard = streamed(http, ASK | {"stream": True})
    data = http.get(f"/v1/runs/{chunks[0]['id']}/receipt").content
    found = check_receipt(data, key_of(http))
    assert (found.outcome, found.reply.content) == ("certified", heard)


def test_a_run_that_was_cut_off_has_one_for_its_segments(runtime, store):
    job = runtime.start(
        {"prompt": "the sky", "rule": {"any_text": True, "max_tokens": 40}}, commit=True
    )
    [piece] = job.next_pieces()
    with closing(Store(store)) as opened:
        with pytest.raises(BadInput, match="has not ended"):
            make_receipt(opened, StoredRun.of(opened, job.run_id))
        runtime.close()
        receipt = make_receipt(opened, StoredRun.of(opened, job.run_id))
        found = check_receipt(receipt.to_bytes(), opened.verifier())
    assert (found.reason, found.reply.content) == ("interrupted", piece.text)
    assert verify_log(store).status == "verified"


@pytest.mark.parametrize("writer", [ledger_module, open_run])
def test_a_log_that_states_another_reply_is_refused(runtime, store, monkeypatch, writer):
    monkeypatch.setattr(writer, "stated_digest", lambda *_: bytes(32))
    run_id = (runtime.run if writer is ledger_module else runtime.certify)(EASY).run_id
    with pytest.raises(EvidenceError, match="did not release"):
        verify_log(store)
    with closing(Store(store)) as opened, pytest.raises(EvidenceError, match="did not release"):
        make_receipt(opened, StoredRun.of(opened, run_id))


def test_either_key_checks_it_across_a_rotation(http, reply):
    data, old = fetched(http, reply), read_key(http.handler.store.folder / "signing.key").signer
    new, signed = Signer("new", bytes(32)), Receipt.from_bytes(data).checkpoint.encode()
    then = old.verifier.open(signed)
    handover = old.hand_over(then.origin, then.size, new.verifier)
    later = new.sign(then._replace(size=then.size + 1, handovers=(handover,)))
    found = check_receipt(data, new.verifier, later=later)
    assert (found.run_id, RETIRED in found.not_checked) == (reply["id"], True)
    with pytest.raises(EvidenceError, match="--checkpoint"):
        check_receipt(data, new.verifier)
    with pytest.raises(EvidenceError, match="not a later one"):
        check_receipt(data, old.verifier, later=old.sign(then._replace(size=1)))


def test_the_commands_need_no_signing_key_store_or_torch(runtime, store, cli, tmp_path):
    run_id, out, cell = runtime.run(EASY).run_id, tmp_path / "r.json", tmp_path / "cell.json"
    uncommitted = runtime.certify(EASY).run_id
    runtime.close()
    (store / "signing.key").unlink()
    write = "log", "receipt", "--store", store, "--out"
    assert "is not committed" in cli(*write, out, uncommitted).err
    assert "overwritten" in cli(*write, store / "log.sqlite3", run_id).err
    assert "cannot write" in cli(*write, tmp_path / "no" / "r.json", run_id).err
    key = json.loads(cli(*write, out, run_id[:8], "--json").out)["key"]
    cell.write_text(json.dumps(EASY.to_dict()))
    assert "goes with a receipt" in cli("verify", store, "--request", cell).err
    shutil.rmtree(store)
    assert verify_receipt(out, key=key, request=cell).reply.content == EASY.target
    assert "needs --key" in cli("verify", out).err
    assert "--replay needs a store" in cli("verify", out, "--key", key, "--replay").err
    assert cli("verify", cell, "--key", key).code == 4
    code = "import sys; sys.modules['torch'] = None; from replaycert.cli.main import main; main()"
    command = [sys.executable, "-c", code, "verify", out, "--key", key, "--request", cell]
    said = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert said.startswith("verified")
    assert checking.GATES in said


@pytest.mark.parametrize(
    ("protocol", "said"),
    [
        (DEFAULT, ["protocol default", "Utility emit", "the reply is whole"]),
        (PAPER, ["protocol paper", "Utility select: it wins the list; the model may say"]),
        (
            DEFAULT.extend(utility=yielding(Condition("always", 1))),
            ["not a shipped one", "Utility custom:given, a user's own", "target was not released"],
        ),
    ],
    ids=["emit", "select", "custom"],
)
def test_it_says_what_the_reply_was_held_to(protocol, said, runtime, store, cli, tmp_path):
    run_id, out = runtime.run(EASY, protocol=protocol).run_id, tmp_path / "r.json"
    key = cli("log", "receipt", run_id, "--out", out, "--json").json["key"]
    found = verify_receipt(out, key=key).protocol
    assert (found.digest, found.utility) == (protocol.digest, protocol.utility)
    shown = " ".join(cli("verify", out, "--key", key).out.split())
    assert [each for each in said if each not in shown] == []
    assert verify_log(store).runs == {"committed": 1}


def test_it_replaces_only_a_receipt(runtime, store, cli, tmp_path):
    first, second, out = runtime.run(EASY).run_id, runtime.run(EASY).run_id, tmp_path / "out"
    write = "log", "receipt", "--store", store, "--out", out
    out.write_bytes(key := (store / "signing.key").read_bytes())
    assert (cli(*write, first).code, out.read_bytes()) == (2, key)
    out.write_bytes(b"")
    assert (cli(*write, first).code, cli(*write, second).code) == (0, 0)
    assert verify_receipt(out, key=cli("log", "key", "--store", store).out).run_id == second


def test_a_file_too_large_to_be_one_is_not_read(tmp_path, monkeypatch):
    monkeypatch.setattr(checking, "MAX_RECEIPT_BYTES", 3)
    (tmp_path / "large").write_text("four")
    with pytest.raises(BadInput, match="at most"):
        checking.read_receipt(tmp_path / "large")


@pytest.mark.parametrize("version", [1, 2])
def test_a_run_of_an_earlier_format_is_refused(version, cli, tmp_path):
    store = shutil.copytree(FIXTURES / f"v{version}" / "store", tmp_path / "old")
    with closing(Store(store)) as opened:
        run_id = opened.ids()[0]
    done = cli("log", "receipt", run_id, "--store", store, "--out", tmp_path / "r")
    assert (done.code, "which has no receipts" in done.err) == (2, True)


def test_it_outlives_an_erasure_and_a_rotation(runtime, store, cli, tmp_path):
    erased, kept = runtime.run(EASY).run_id, runtime.run(EASY).run_id
    runtime.close()
    before, after, later = (tmp_path / name for name in ("before", "after", "later"))

    def log(*arguments):
        return cli("log", *arguments, "--store", store, "--json")

    old = log("receipt", erased, "--out", before).json["key"]
    assert log("erase", "--run", erased).code == 0
    new = log("rotate-key").json["key"]
    later.write_text(log("checkpoint").json["checkpoint"])
    assert log("receipt", kept, "--out", after).code == 0
    for file, key in ((before, old), (after, old), (after, new)):
        assert cli("verify", file, "--key", key).code == 0
    assert cli("verify", before, "--key", new, "--checkpoint", later).code == 0
    refused = log("receipt", erased, "--out", tmp_path / "again")
    assert (refused.code, "erased, so it has no outcome or receipt" in refused.err) == (2, True)
    require_every_bit(after.read_bytes(), Verifier.parse(old))
