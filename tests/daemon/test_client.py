import pytest
from msgspec.structs import replace

from replaycert import (
    BadInput,
    Client,
    Condition,
    EvidenceError,
    Unavailable,
    load_action,
    load_protocol,
)
from replaycert.daemon import routes
from replaycert.daemon.request_handler import RequestHandler
from tests.cells import EASY, EASY_FLAGS, GIVEN, UNREACHABLE
from tests.daemon.serving import TOKEN, in_thread
from tests.own_utilities import yielding
from tests.verify.forging import SIGNER


@pytest.fixture
def client(http):
    with Client(http.url, TOKEN, key=str(http.service.ledger.store.verifier())) as opened:
        yield opened


def test_the_client_gives_the_runtimes_own_outcomes(client, http):
    certified = client.certify(EASY, protocol="paper", least_energy=True)
    earlier = client.checkpoint()
    committed = client.commit(certified.run_id[:8], more=2)
    assert (certified.status, committed) == ("certified", http.service.outcome(certified.run_id))
    assert client.run(UNREACHABLE, action=certified.action).status == "rejected"
    assert client.checkpoint(since=earlier) != earlier
    run_id = client.submit(UNREACHABLE, protocol="endless")
    assert client.outcome(run_id) is None
    assert client.cancel(run_id).reason == "cancelled"


def test_a_daemon_under_another_key_is_not_believed(http):
    with Client(http.url, TOKEN, key=str(SIGNER.verifier)) as client, pytest.raises(EvidenceError):
        client.run(GIVEN)


def test_a_proof_that_does_not_hold_is_caught(client, monkeypatch):
    prove_run = routes.prove_run

    def falsely(*arguments):
        note, proofs = prove_run(*arguments)
        return note, replace(
            proofs, entries=tuple(replace(e, proof=e.proof[::-1]) for e in proofs.entries)
        )

    monkeypatch.setattr(routes, "prove_run", falsely)
    with pytest.raises(EvidenceError, match="inclusion"):
        client.run(GIVEN)


@pytest.mark.parametrize("check", ["binding", "verdict"])
def test_a_reply_that_the_log_does_not_bear_out_is_caught(check, client, monkeypatch):
    other = client.certify(GIVEN)
    lie = other if check == "binding" else replace(other, status="committed", text="green")
    monkeypatch.setattr(RequestHandler, "certify", lambda *_: lie)
    with pytest.raises(EvidenceError, match=check):
        client.run(EASY)


def test_a_run_whose_conditions_it_cannot_check_is_not_believed(model, store):
    own = load_protocol("default").extend(name="own", utility=yielding(Condition("always", 1)))
    with in_thread(model, store, first=own) as http, Client(http.url, TOKEN) as client:
        assert client.run(GIVEN, protocol="default").status == "committed"
        with pytest.raises(EvidenceError, match="cannot check the Utility custom:given"):
            client.run(GIVEN)


@pytest.mark.slow
def test_a_busy_daemon_is_waited_for_as_long_as_patience_lasts(model, store):
    with in_thread(model, store, queue=1) as http, Client(http.url, TOKEN, patience=0) as hasty:
        run_id = hasty.submit(UNREACHABLE, protocol="endless")
        with pytest.raises(Unavailable, match="429"):
            hasty.run(GIVEN)
        hasty.cancel(run_id)
        hasty.submit(UNREACHABLE, protocol="endless", deadline=0.5)
        with Client(http.url, TOKEN) as patient:
            assert patient.run(GIVEN).status == "committed"
    with Client(http.url, TOKEN) as client, pytest.raises(Unavailable, match="cannot reach"):
        client.run(GIVEN)


def test_a_malformed_token_is_never_quoted():
    with pytest.raises(BadInput) as refused:
        Client("http://127.0.0.1:1", f"{TOKEN}\n# staging")
    assert TOKEN not in str(refused.value)


def test_a_wrong_token_is_bad_input(http):
    with Client(http.url, "a-wrong-token") as client, pytest.raises(BadInput, match="401"):
        client.run(GIVEN)


def test_the_commands_take_a_server(cli, http, tmp_path):
    (token := tmp_path / "token").write_text(TOKEN + "\n")
    remote, saved = ("--server", http.url, "--token-file", token), tmp_path / "a.safetensors"
    certified = cli("certify", *EASY_FLAGS, *remote, "--save-action", saved, "--json").json
    assert load_action(saved).digest.hex() == certified["action"]["digest"]
    assert cli("commit", certified["run_id"], *remote, "--protocol", "paper").code == 2
    assert cli("commit", certified["run_id"], *remote, "--json").json["text"] == "green"
    assert "committed" in cli("run", *EASY_FLAGS, *remote, "--action", saved, "--more", "2").out
    assert cli("run", *EASY_FLAGS, *remote, "--model", "gpt2").code == 2
    assert cli("run", *EASY_FLAGS, "--server", http.url).code == 2


def test_commit_holds_a_run_that_is_still_going_to_the_protocol_given(cli, client, http, tmp_path):
    (token := tmp_path / "token").write_text(TOKEN)
    run_id = client.submit(UNREACHABLE, protocol="endless", deadline=5)
    done = cli("commit", run_id, "--server", http.url, "--token-file", token, "--protocol", "paper")
    assert "under another protocol, named 'endless'" in done.err
    assert client.outcome(run_id) is None


def test_a_retry_with_an_action_is_the_same_request(client):
    action = client.certify(EASY).action
    retries = [client.certify(EASY, action=action, idempotency_key="k") for _ in range(6)]
    assert len({each.run_id for each in retries}) == 1
