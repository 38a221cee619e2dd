"""Only what can finish is admitted, and a reply that keeps coming keeps its time."""

import time
from math import inf

import pytest

from replaycert import Rule
from replaycert.client.messages import CertifyAndCommit
from replaycert.daemon.dispatcher import QueueFull
from replaycert.daemon.forecast import ExpectedRows, ForecastItem, RecentCosts, overrun
from replaycert.daemon.queued_request import Deadline
from replaycert.engine.throughput import Throughput
from replaycert.runtime.job import Job
from replaycert.runtime.service import Service
from tests.daemon.serving import SENT, in_thread

RATE = 500
REPLY = ExpectedRows(prompt=100, reply=600)
ENDLESS = {"prompt": "the sky", "target": "~" * 30, "protocol": "endless"}
TEXT = {"prompt": "the sky", "rule": {"never": ["~"], "max_tokens": 60}}


def claim(demand, seconds):
    return ForecastItem(demand, demand, seconds, seconds)


def test_at_four_times_capacity_what_is_admitted_fits_and_fills_most_of_the_time():
    held = []
    for _ in range(4 * 30 * RATE // 700):
        if not overrun(held, [claim(REPLY, 30)], RATE):
            held.append(claim(REPLY, 30))
    assert 15 < len(held) * 700 / RATE <= 30


def test_a_short_request_passes_long_ones_unless_it_would_make_one_late():
    short, long = claim(ExpectedRows(20, 30), 5), claim(ExpectedRows(0, 30_000), 3600)
    assert not overrun([long] * 10, [short], RATE)
    assert overrun([long] * 10, [claim(REPLY, 5)], RATE)
    assert overrun([claim(REPLY, 2.5)], [claim(REPLY, 3600)], RATE)
    assert not overrun([claim(REPLY, 0.01), long], [claim(REPLY, 3600)], RATE)  # late already


def test_newcomers_cannot_use_up_a_reserve_as_its_deadline_nears():
    half = ExpectedRows(reply=300)
    nearly_due, others = ForecastItem(half, half, seconds=9, span=30), [claim(REPLY, 30)] * 3
    assert overrun([nearly_due, *others], [claim(REPLY, 30)], RATE)
    assert not overrun([nearly_due._replace(span=9), *others], [claim(REPLY, 30)], RATE)


def test_small_passes_hardly_lower_the_throughput():
    throughput = Throughput()
    for rows, seconds in [(128, 0.25)] * 4 + [(3, 0.02)] * 200:
        throughput.note(rows, seconds)
    assert 450 < throughput.rows_a_second < 512


def test_a_reply_is_expected_to_be_as_long_as_recent_ones_and_not_as_its_limit(model, store):
    with Service(model, store=store) as service:
        cell = {"prompt": "the sky", "rule": {"never": ["~"], "stop": ["e"], "max_tokens": 500}}
        subject, outcome = service.make_request(cell, service.protocol).subject, service.run(cell)
    history, tokens = RecentCosts(), len(outcome.reply_ids)
    assert history.demand(subject, known_tokens=1) == (2 * len(subject.prompt_ids) - 2, 3 * 256)
    for _ in range(64):
        history.note(subject, outcome, 3 * tokens)
    assert history.demand(subject, 0).reply == pytest.approx(3 * tokens, abs=12)


def test_a_wait_past_the_deadline_is_refused_at_once_and_nothing_is_logged(http, monkeypatch):
    assert http.service.rows_a_second > 0  # before any request
    monkeypatch.setattr(Service, "rows_a_second", 5)
    headers = {"Prefer": "respond-async"}
    busy = http.post("/v1/run", json=ENDLESS | {"deadline": 3600}, headers=headers).json()
    refused = http.post("/v1/run", json=TEXT | {"deadline": 10})
    assert (refused.status_code, "deadline" in refused.json()["detail"]) == (429, True)
    assert 1 < int(refused.headers["Retry-After"]) <= 30
    assert http.handler.store.ids() == [busy["run_id"]]
    assert http.post("/v1/run", json=TEXT | {"deadline": 600}).json()["status"] == "committed"
    http.post(f"/v1/runs/{busy['run_id']}/cancel")
    assert http.post("/v1/run", json=TEXT | {"deadline": 10}).json()["status"] == "committed"


def test_runs_of_one_request_are_all_admitted_or_none(model, store):
    ask = CertifyAndCommit(prompt="the sky", rule=Rule(never=("~",), max_tokens=2)), None
    with in_thread(model, store, queue=3) as http:
        http.post("/v1/run", json=ENDLESS, headers={"Prefer": "respond-async"})
        with pytest.raises(QueueFull):
            http.handler.certify_together([ask] * 3, time.monotonic(), http.operator, SENT)
        assert len(http.handler.store.ids()) == 1
        for work in http.handler.certify_together([ask] * 2, time.monotonic(), http.operator, SENT):
            assert work.result.result(60).status == "committed"


@pytest.mark.parametrize(("named", "is_renewed"), [({}, True), ({"deadline": 120}, False)])
def test_each_segment_renews_only_the_default_deadline(named, is_renewed, http, monkeypatch):
    given, postpone = [], Job.postpone

    def noted(job, seconds):
        given.append(seconds)
        time.sleep(0.2)
        postpone(job, seconds)

    monkeypatch.setattr(Job, "postpone", noted)
    assert http.post("/v1/run", json=TEXT | named).json()["status"] == "committed"
    assert (given[-1] > given[0] - 0.2) == is_renewed


def test_no_renewal_passes_the_latest_time():
    now = time.monotonic()
    assert Deadline(now + 1, span=inf, latest=now + 5).renewed().expires == now + 5


def test_a_new_attempt_under_one_key_draws_the_same_seed(http):
    body, key = TEXT | {"sampling": {"temperature": 1}}, {"Idempotency-Key": "drawn"}
    missed = http.post("/v1/run", json=body | {"deadline": 1e-9}, headers=key).json()
    again = http.post("/v1/run", json=body, headers=key).json()
    other = http.post("/v1/run", json=body).json()
    assert missed["run_id"] != again["run_id"]
    assert missed["sampling"]["seed"] == again["sampling"]["seed"] != other["sampling"]["seed"]
