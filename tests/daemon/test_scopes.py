"""What each token may call, and whose runs it sees."""

from pathlib import Path

import pytest
from fastapi.routing import iter_route_contexts

from replaycert import Client, verify_log
from replaycert.formats.token_file import add_token, revoke_token
from replaycert.reading.evidence import open_evidence
from replaycert.reading.filters import Filters
from replaycert.reading.listing import list_runs
from tests.cells import EASY, UNREACHABLE
from tests.daemon.named_tokens import CHAT, HELLO, bearer, with_tokens
from tests.daemon.serving import in_thread
from tests.reading.logs import edit
from tests.verify import second_verifier

CELL = EASY.to_dict()
CALLERS = "nobody", "chat", "run", "other", "audit", "operator"
"""The run that a route names is that of `run`. `other` has the same scope."""
ANSWERS = {
    "GET /healthz": (200, 200, 200, 200, 200, 200),
    "GET /readyz": (200, 200, 200, 200, 200, 200),
    "GET /metrics": (401, 403, 403, 403, 200, 200),
    "GET /openapi.json": (401, 403, 200, 200, 200, 200),
    "GET /v1/models": (401, 200, 200, 200, 200, 200),
    "GET /v1/models/{name:path}": (401, 200, 200, 200, 200, 200),
    "POST /v1/chat/completions": (401, 200, 200, 200, 403, 200),
    "POST /v1/responses": (401, 200, 200, 200, 403, 200),
    "GET /v1/responses/{rest:path}": (401, 400, 400, 400, 403, 400),
    "DELETE /v1/responses/{rest:path}": (401, 400, 400, 400, 403, 400),
    "POST /v1/certify": (401, 403, 200, 200, 403, 200),
    "POST /v1/run": (401, 403, 200, 200, 403, 200),
    "POST /v1/commit": (401, 403, 200, 404, 403, 200),
    "GET /v1/runs": (401, 403, 200, 200, 200, 200),
    "GET /v1/runs/{run_id}": (401, 403, 200, 404, 200, 200),
    "POST /v1/runs/{run_id}/cancel": (401, 403, 200, 404, 403, 200),
    "GET /v1/runs/{run_id}/action": (401, 403, 200, 404, 200, 200),
    "GET /v1/runs/{run_id}/proof": (401, 403, 200, 404, 200, 200),
    "GET /v1/runs/{run_id}/receipt": (401, 404, 200, 404, 200, 200),
    "GET /v1/checkpoint": (401, 403, 200, 200, 200, 200),
    "GET /v1/consistency": (401, 403, 200, 200, 200, 200),
}


@pytest.fixture(scope="module")
def http(model, tmp_path_factory):
    scopes = {"chat": "chat", "run": "run", "other": "run", "audit": "audit"}
    with with_tokens(model, tmp_path_factory.mktemp("scopes"), **scopes) as connected:
        connected.tokens["nobody"] = "not-a-token"
        connected.run_id = post(connected, "run", "/v1/certify", CELL).json()["run_id"]
        yield connected


def post(http, name, path, body=None, **headers):
    return http.post(path, json=body, headers=bearer(http.tokens[name], **headers))


def get(http, name, path, **params):
    return http.get(path, params=params, headers=bearer(http.tokens[name]))


def test_the_table_has_every_route_of_the_app(http):
    routes = iter_route_contexts(http.daemon.config.app.routes)
    assert {f"{method} {each.path}" for each in routes for method in each.methods} == set(ANSWERS)


@pytest.mark.parametrize("route", ANSWERS)
def test_every_route_answers_every_scope_as_listed(http, model, route):
    method, path = route.split()
    body = {
        CHAT: HELLO,
        "/v1/responses": {"input": "the sky is", "max_output_tokens": 4},
        "/v1/commit": {"run_id": http.run_id},
    }.get(path, CELL)
    is_committed = path.endswith("receipt")
    run_id = post(http, "run", "/v1/run", CELL).json()["run_id"] if is_committed else http.run_id
    url = path.replace(":path", "").format(run_id=run_id, name=model, rest="a")
    sizes = {"old": 1, "new": 1} if path == "/v1/consistency" else None

    def answers(method):
        sent = {"json": body if method == "POST" else None, "params": sizes}
        each = (bearer(http.tokens[name]) for name in CALLERS)
        return tuple(http.request(method, url, headers=one, **sent).status_code for one in each)

    assert answers(method) == ANSWERS[route]
    if method == "GET":
        assert answers("HEAD") == ANSWERS[route]


def test_a_route_that_no_scope_lists_is_the_operators_alone(model, tmp_path):
    with with_tokens(model, tmp_path, run="run", audit="audit") as http:
        http.daemon.config.app.get("/v1/new")(lambda: "new")
        answers = [get(http, name, "/v1/new") for name in ("run", "audit", "operator")]
    assert [each.status_code for each in answers] == [403, 403, 200]
    assert answers[0].json()["detail"] == "a token of the scope `run` may not GET /v1/new"


def test_anothers_run_is_answered_as_one_that_does_not_exist(http):
    operators = post(http, "operator", "/v1/certify", CELL).json()["run_id"]
    missing = get(http, "other", f"/v1/runs/{'0' * 32}").json()
    for run_id in (http.run_id, http.run_id[:8], operators):
        assert get(http, "other", f"/v1/runs/{run_id}").json() == missing
        assert post(http, "other", "/v1/commit", {"run_id": run_id}).json() == missing
    assert http.service.outcome(operators).status == "certified"


def test_anothers_search_cannot_be_watched_or_cancelled(http):
    endless = UNREACHABLE.to_dict() | {"protocol": "endless"}
    run = post(http, "run", "/v1/run", endless, Prefer="respond-async").headers["Location"]
    assert post(http, "other", f"{run}/cancel").status_code == 404
    assert get(http, "other", run).status_code == 404
    assert get(http, "other", f"{run}/proof", step=1).status_code == 404
    assert get(http, "run", run).json()["status"] == "running"
    assert post(http, "run", f"{run}/cancel").json()["reason"] == "cancelled"


@pytest.mark.parametrize("is_indexed", [True, False])
def test_a_list_and_its_totals_hold_only_a_tokens_own_runs(http, is_indexed):
    for name in ("other", "operator"):
        post(http, name, "/v1/certify", CELL)
    if not is_indexed:
        edit(http.handler.store.folder, "DELETE FROM indexed")
    own, every = (get(http, name, "/v1/runs").json() for name in ("other", "audit"))
    assert {run["token"] for run in own["runs"]} == {"other"}
    assert {run["token"] for run in every["runs"]} >= {"run", "other", None}
    assert own["totals"]["runs"] == len(own["runs"])
    assert own["totals"] == get(http, "audit", "/v1/runs", token="other").json()["totals"]
    assert get(http, "other", "/v1/runs", token="run").json()["totals"]["runs"] == 0


def test_a_token_is_shown_no_study_and_no_run_of_an_earlier_release():
    with open_evidence(Path(__file__).parents[1] / "fixtures/v1/store") as evidence:
        [study, *_] = list_runs(evidence, Filters(), limit=1).studies
        for named in (None, study.study_id):
            found = list_runs(evidence, Filters(study=named, token_id="0" * 32))
            assert (found.studies, found.runs) == ((), ())


def test_a_key_belongs_to_its_token(http):
    def run_of(name, body=HELLO):
        return post(http, name, CHAT, body, Idempotency_Key="shared").json()["id"]

    first = [run_of("chat"), run_of("run"), run_of("operator", HELLO | {"max_tokens": 3})]
    assert len(set(first)) == 3
    assert [run_of("chat"), run_of("run")] == first[:2]
    commit = post(http, "run", "/v1/commit", {"run_id": http.run_id}, Idempotency_Key="commit")
    search = post(http, "other", "/v1/certify", CELL, Idempotency_Key="commit")
    assert (commit.status_code, search.status_code) == (200, 200)


def test_the_operators_keys_are_those_of_a_daemon_with_one_token(model, tmp_path):
    with in_thread(model, tmp_path / "store") as http:
        first = http.post("/v1/run", json=CELL, headers={"Idempotency-Key": "k"}).json()
    with with_tokens(model, tmp_path, run="run") as http:
        assert post(http, "operator", "/v1/run", CELL, Idempotency_Key="k").json() == first


def test_a_name_that_is_given_again_inherits_nothing(http):
    def add():
        http.tokens["again"] = add_token(http.files.tokens_file, "again", "run", None)[1]
        http.reload()

    add()
    old = http.tokens["again"]
    run_id = post(http, "again", "/v1/certify", CELL, Idempotency_Key="k").json()["run_id"]
    revoke_token(http.files.tokens_file, "again")
    add()
    assert http.get("/v1/models", headers=bearer(old)).status_code == 401
    assert get(http, "again", f"/v1/runs/{run_id}").status_code == 404
    assert get(http, "again", "/v1/runs", token="again").json()["runs"] == []
    assert post(http, "again", "/v1/certify", CELL, Idempotency_Key="k").json()["run_id"] != run_id


def test_the_client_works_with_a_run_token_and_the_log_names_it(http, cli, tmp_path):
    with Client(http.url, http.tokens["run"]) as client:
        run_id = client.commit(client.certify(EASY).run_id).run_id
        assert client.checkpoint(since=client.checkpoint())
    store = "--store", http.handler.store.folder
    assert cli("log", "show", run_id, *store, "--json").json["token"] == "run"
    assert ["token", "run"] in map(str.split, cli("log", "show", run_id, *store).out.splitlines())
    lines = cli("log", "list", "--token", "run", *store).out.splitlines()
    assert lines
    assert all(" [run] " in line for line in lines)
    assert verify_log(http.handler.store.folder).status == "verified"
    cli("log", "export", "--run", run_id, tmp_path / "export", *store)
    key = str(http.handler.store.verifier())
    assert second_verifier.verify(tmp_path / "export", key)[run_id]["text"] == "green"
