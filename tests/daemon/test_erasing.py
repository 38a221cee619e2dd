"""A daemon whose runs are erased, by `log erase` beside it or by `--retain`."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from replaycert import verify_log
from replaycert.runtime.service import Service
from tests.cells import GIVEN
from tests.daemon.serving import in_thread, until
from tests.reading.logs import DAY, at, edit
from tests.records import asking, bytes_in

KEY = {"Idempotency-Key": "zebra-key"}
CELL = GIVEN.to_dict() | {"id": "zebra-id"}


def test_an_erased_run_is_gone_from_every_route(http, store, cli, monkeypatch):
    left, clear = [], Service.clear_prefix_cache

    def noting(service):
        before = service.cached_bytes()
        clear(service)
        left.append((before > 0, service.cached_bytes()))

    monkeypatch.setattr(Service, "clear_prefix_cache", noting)
    run_id = http.post("/v1/certify", json=CELL, headers=KEY).json()["run_id"]
    assert cli("log", "erase", "--id", "zebra-id", "--store", store).code == 0
    assert b"zebra" not in bytes_in(store)
    answers = [
        *(http.get(f"/v1/runs/{run_id}{part}") for part in ("", "/action", "/proof", "/receipt")),
        http.post(f"/v1/runs/{run_id}/cancel"),
        http.post("/v1/commit", json={"run_id": run_id}),
        http.post("/v1/certify", json=CELL, headers=KEY),
    ]
    assert [each.status_code for each in answers] == [410] * len(answers)
    assert [run["erased"] for run in http.get("/v1/runs").json()["runs"]] == [True]
    until(lambda: left)
    assert left == [(True, 0)]
    assert http.post("/v1/run", json=CELL).json()["status"] == "committed"


def test_runs_are_erased_under_traffic(http, store, cli):
    def ask(_):
        return http.post("/v1/run", json=GIVEN.to_dict()).json()

    earlier = [ask(each)["run_id"] for each in range(3)]
    with ThreadPoolExecutor(2) as threads:
        later = threads.map(ask, range(8))
        codes = [cli("log", "erase", "--run", each, "--store", store).code for each in earlier]
    assert codes == [0, 0, 0]
    assert {each["status"] for each in later} == {"committed"}
    assert verify_log(store, allow_erased=True).erased == 3


def test_retain_erases_only_what_is_older(model, ledger, store):
    with at(f"{DAY}T09:00"):
        old = asking(ledger, "zebra-secret")
    new = asking(ledger, "recent")
    with in_thread(model, store, retain=30) as http:
        until(lambda: http.get(f"/v1/runs/{old}").status_code == 410)
        assert http.get(f"/v1/runs/{new}").status_code == 200
    assert b"zebra-secret" not in bytes_in(store)


def test_retain_goes_on_past_a_damaged_entry(model, ledger, store):
    with at(f"{DAY}T09:00"):
        damaged, old = asking(ledger, "one"), asking(ledger, "zebra-secret")
    edit(store, f"UPDATE entries SET data = x'00' WHERE id = '{damaged}' AND step = 1")
    with in_thread(model, store, retain=30) as http:
        until(lambda: http.get(f"/v1/runs/{old}").status_code == 410)
    assert b"zebra-secret" not in bytes_in(store)


@pytest.mark.parametrize("days", ["0", "-1", "nan", "inf", "soon"])
def test_retain_takes_a_number_of_days(days, cli):
    done = cli("serve", "--retain", days)
    assert (done.code, "--retain" in done.err, " days" in done.err) == (2, True, True)
