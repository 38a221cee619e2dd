import jsonschema_rs

from tests import records
from tests.reading.logs import DAY, three_days


def test_runs_are_filtered_totalled_and_paged(http, cli):
    ids = three_days(http.service.ledger)
    uncommitted = records.certified(http.service.ledger)
    first = http.get("/v1/runs", params={"day": DAY, "steered": True, "limit": 1}).json()
    second = http.get("/v1/runs", params={"day": DAY, "limit": 1, "before": first["next"]}).json()
    assert [page["runs"][0]["run_id"] for page in (first, second)] == [ids[2], ids[1]]
    assert second["next"] is None
    assert first["totals"] == cli("log", "list", "--day", DAY, "--json").json["totals"]
    [row] = http.get("/v1/runs", params={"status": ["certified", "open"]}).json()["runs"]
    assert (row["run_id"], row["text"]) == (uncommitted, None)
    for name in ("id", "policy", "study"):
        assert http.get("/v1/runs", params={name: "abcdef"}).json()["totals"]["runs"] == 0

    components = http.get("/openapi.json").json()["components"]
    jsonschema_rs.validate(
        {"$ref": "#/components/schemas/RunList", "components": components}, first
    )
    for bad in ({"day": "soon"}, {"status": "done"}, {"limit": 201}, {"before": -1}, {"dya": DAY}):
        assert http.get("/v1/runs", params=bad).status_code == 422, bad
    assert http.get("/v1/runs", headers={"Authorization": ""}).status_code == 401
