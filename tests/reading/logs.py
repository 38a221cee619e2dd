"""Logs to read, and ways to damage them."""

import secrets
import sqlite3
from contextlib import closing, contextmanager
from datetime import datetime
from unittest.mock import patch

from msgspec.structs import replace

from replaycert.certs.terms import SaltedPolicy
from tests import records

DAY = "2026-03-14"
MARKUP = "<script>alert(1)</script> the \u202e old </dd> sky is"
FALLBACK = "<i>Ask the desk.</i>"
POLICY = f"""
name = "desk"
fallback = "{FALLBACK}"
[rule]
never = ["grey"]
max_tokens = 4
"""
AS_VERSION_2 = (
    *(f"DROP TABLE {each}" for each in ("runs", "indexed", "texts", "erasures", "uncompacted")),
    "PRAGMA user_version = 2",
)


@contextmanager
def at(time):
    """The ledger's clock stands at this time in UTC."""
    stamp = round(1000 * datetime.fromisoformat(f"{time}Z").timestamp())
    with patch("replaycert.audit.period.time_ns", return_value=stamp * 1_000_000):
        yield


def edit(store, *statements):
    with closing(sqlite3.connect(store / "log.sqlite3")) as db, db:
        for statement in statements:
            db.execute(statement)


def bound_run(service, cell, protocol, policy, commits=True):
    request = service.make_request(cell, protocol, more=0 if commits else None)
    subject = replace(request.subject, policy=SaltedPolicy(b"p" * 32, policy))
    return service.begin(request._replace(subject=subject), secrets.token_hex(16), None).result()


def three_days(ledger):
    """Runs of no model, on each side of both ends of `DAY`."""
    ids = []
    for time in ("13T23:59:59.999", "14T00:00", "14T23:59:59.999", "15T00:00"):
        with at(f"2026-03-{time}"):
            ids.append(records.committed(ledger))
    return ids


def listed(cli, *flags):
    done = cli("log", "list", *flags, "--json")
    assert done.code == 0, done.err
    return [row["run_id"] for row in done.json["runs"]]
