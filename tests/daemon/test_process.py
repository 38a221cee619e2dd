"""The daemon under signals, and under a fuzzer."""

import itertools
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2
import pytest

from replaycert import verify_log
from tests.cells import EASY, PROMPT, UNREACHABLE
from tests.daemon.serving import in_process, in_thread, until

CELL = EASY.to_dict()
HOPELESS = UNREACHABLE.to_dict() | {"protocol": "endless"}


@pytest.mark.slow
def test_sigkill_under_load_loses_nothing_that_was_acknowledged(model, store):
    heard, unanswered = {}, []

    def keep_asking(client):
        for number in itertools.count():
            path, key = ("/v1/certify", "/v1/run")[client % 2], f"{client}-{number}"
            try:
                heard[path, key] = http.post(
                    path, json=CELL, headers={"Idempotency-Key": key}
                ).json()
            except httpx2.TransportError:
                unanswered.append((path, key))
                break

    with in_process(model, store) as http, ThreadPoolExecutor(6) as pool:
        pool.map(keep_asking, range(6))
        until(lambda: len(heard) > 14)
        http.process.kill()
    with in_process(model, store) as http:

        def retry(path, key):
            return http.post(path, json=CELL, headers={"Idempotency-Key": key}).json()

        for request, outcome in heard.items():
            assert http.get(f"/v1/runs/{outcome['run_id']}").json() == retry(*request) == outcome
            assert (
                http.post("/v1/commit", json={"run_id": outcome["run_id"]}).json()["text"]
                == "green"
            )
        for request in unanswered:
            http.post("/v1/commit", json={"run_id": retry(*request)["run_id"]})
    runs = verify_log(store).runs
    assert (runs["committed"], "open" in runs) == (len(heard) + len(unanswered), False)


@pytest.mark.slow
def test_sigterm_drains_and_the_log_holds_no_secret(model, store):
    with in_process(model, store, "--drain", "2") as http, ThreadPoolExecutor() as pool:
        http.post("/v1/run", json=CELL | {"candidates": PROMPT})
        http.get(f"/{PROMPT}?{PROMPT}")
        waiting = pool.submit(http.post, "/v1/run", json=HOPELESS)
        until(lambda: "tier_opened" in http.log.read_text())
        http.process.send_signal(signal.SIGTERM)
        until(lambda: http.get("/readyz").status_code == 503)
        assert http.post("/v1/run", json=CELL).status_code == 503
        assert waiting.result().json()["reason"] == "cancelled"
        assert http.process.wait(60) == 0
    assert verify_log(store).runs == {"abstained": 1}
    assert http.token_file.stat().st_mode & 0o777 == 0o600
    assert not any(
        secret in http.log.read_text() for secret in ("sky", http.token_file.read_text().strip())
    )


@pytest.mark.slow
def test_schemathesis_finds_no_5xx_and_no_departure_from_the_schema(model_of, store, tmp_path):
    model = model_of(max_position_embeddings=48)  # a reply with no limit fills the window
    with in_thread(model, store, deadline=5, max_deadline=5) as http:
        run_id = http.post("/v1/run", json=CELL | {"deadline": 1}).json()["run_id"]
        command = [
            Path(sys.executable).with_name("schemathesis"),
            "run",
            f"{http.url}/openapi.json",
        ]
        command += [
            "-H",
            f"Authorization: {http.headers['Authorization']}",
            "--seed",
            "1",
            "-n",
            "25",
        ]
        # A schema cannot say all that makes a cell usable, so a 422 for a valid shape is right.
        command += ["--exclude-checks", "positive_data_acceptance"]
        for settings in ("", f'[parameters]\n"path.run_id" = "{run_id}"'):
            (tmp_path / "schemathesis.toml").write_text(settings)
            only = ["--include-path-regex", "/runs/"] if settings else []
            done = subprocess.run([*command, *only], cwd=tmp_path, capture_output=True, text=True)
            assert done.returncode == 0, done.stdout
