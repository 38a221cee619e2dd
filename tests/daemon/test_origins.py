"""Pages in a browser, and what it asks before it lets one call."""

import gzip

import pytest
from click.testing import CliRunner

from replaycert.cli.serve import as_origin, serve
from tests.daemon.serving import in_thread

PAGE = "http://localhost:3000"
CHAT = "/v1/chat/completions"
ALLOWED = "Access-Control-Allow-Origin"
ASKED = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}


@pytest.fixture
def http(model, store):
    with in_thread(model, store, allowed_origins=(PAGE,)) as connected:
        yield connected


def without_token(http, method, headers):
    request = http.build_request(method, CHAT, headers=headers)
    del request.headers["Authorization"]
    return http.send(request)


def preflight(http, origin):
    headers = {
        "Origin": origin,
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization,x-stainless-os",
    }
    return without_token(http, "OPTIONS", headers)


def test_a_named_origin_may_call_and_read_replies_and_refusals(http):
    asked = preflight(http, PAGE)
    assert (asked.status_code, asked.headers[ALLOWED]) == (200, PAGE)
    assert asked.headers["Access-Control-Allow-Headers"] == "authorization,x-stainless-os"
    page = {"Origin": PAGE}
    answers = [
        http.post(CHAT, json=ASKED, headers=page),
        http.post(CHAT, json=ASKED | {"stream": True}, headers=page),
        http.post(CHAT, json={}, headers=page),
        without_token(http, "POST", page),
        without_token(http, "OPTIONS", page),
        http.get("/v1/models", headers=page | {"Host": "other.test"}),
    ]
    assert [answer.status_code for answer in answers] == [200, 200, 400, 401, 401, 403]
    for answer in answers:
        assert answer.headers[ALLOWED] == PAGE
        assert "Retry-After" in answer.headers["Access-Control-Expose-Headers"]


def test_any_other_origin_is_refused(http):
    for origin in "http://localhost:3001", "https://localhost:3000", "null":
        posted = http.post(CHAT, json=ASKED, headers={"Origin": origin})
        for answer in preflight(http, origin), posted:
            assert answer.status_code == 403
            assert "--allow-origin" in answer.text
            assert ALLOWED not in answer.headers


def test_a_compressed_body_is_refused_as_that(http):
    for path in CHAT, "/v1/run":
        answer = http.post(path, content=gzip.compress(b"{}"), headers={"Content-Encoding": "gzip"})
        assert (answer.status_code, answer.headers["Accept-Encoding"]) == (415, "identity")
        assert "may not be compressed" in answer.text
    assert http.post(CHAT, json=ASKED, headers={"Content-Encoding": "identity"}).status_code == 200


def test_an_origin_is_spelled_as_a_browser_would():
    assert as_origin("HTTPS://App.example:443/") == "https://app.example"
    for origin in "http://[::1]:8080", "tauri://localhost", "https://app.example:80":
        assert as_origin(origin) == origin


@pytest.mark.parametrize("text", ["*", "null", "localhost:3000", "http://*.a.test", f"{PAGE}/app"])
def test_what_is_not_one_origin_is_refused(text):
    result = CliRunner().invoke(serve, ["--token-file", "unused", "--allow-origin", text])
    assert result.exit_code == 2
    assert "is not one origin" in result.output
