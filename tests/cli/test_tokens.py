import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from replaycert import BadInput
from replaycert.formats import token_file
from replaycert.formats.token_file import add_token, digest_of, read_tokens, revoke_token


@pytest.fixture
def tokens(tmp_path):
    add_token(tmp_path / "tokens.json", "shop", "chat", None)
    return tmp_path / "tokens.json"


def test_a_token_is_shown_once_and_kept_as_a_digest(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("p.toml").write_text('name = "p"\n[rule]\nnever = ["a"]')
    given = "--tokens", "new/tokens.json"
    first = cli("token", "add", "a", *given, "--scope", "audit").out.strip()
    second = cli("token", "add", "b", *given, "--scope", "run", "--policy", "p.toml", "--json").json
    path = tmp_path / "new/tokens.json"
    secrets = first, second.pop("token")
    assert [each.sha256 for each in read_tokens(path)] == list(map(digest_of, secrets))
    assert not any(each in path.read_text() for each in secrets)
    assert (path.stat().st_mode & 0o777, list(path.parent.iterdir())) == (0o600, [path])
    assert second["policy"] == str(tmp_path / "p.toml")
    lines = cli("token", "list", *given).out.splitlines()
    assert [line.split()[:2] for line in lines] == [["a", "audit"], ["b", "run"]]
    assert cli("token", "revoke", "a", *given).code == 0
    assert cli("token", "list", *given, "--json").json == {"tokens": [second]}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["add", "shop", "--scope", "run"], "already has"),
        (["add", "two words", "--scope", "run"], "a token's name"),
        (["add", "a\n", "--scope", "run"], "a token's name"),
        (["add", "a" * 65, "--scope", "run"], "a token's name"),
        (["add", "a", "--scope", "operator"], "is not one of"),
        (["add", "a", "--scope", "chat", "--policy", "missing.toml"], "cannot read"),
        (["add", "a", "--scope", "audit", "--policy", "p.toml"], "takes no policy"),
        (["revoke", "nobody"], "no token named"),
    ],
)
def test_bad_input_changes_nothing(cli, tokens, monkeypatch, arguments, cause):
    monkeypatch.chdir(tokens.parent)
    Path("p.toml").write_text('name = "p"\n[rule]\nnever = ["a"]')
    before, result = tokens.read_text(), cli("token", *arguments, "--tokens", tokens)
    assert (result.code, cause in result.err, tokens.read_text()) == (2, True, before)


def test_a_file_that_is_not_one_of_tokens_is_refused_and_kept(tokens):
    [one] = json.loads(tokens.read_text())["tokens"]
    documents = [[one, one | {"name": "twin"}], [one | {"scope": "operator"}]]
    for text in ("a-token", *(json.dumps({"version": 1, "tokens": each}) for each in documents)):
        tokens.write_text(text)
        with pytest.raises(BadInput, match=r"not a file that|the same `id`"):
            add_token(tokens, "a", "chat", None)
        assert tokens.read_text() == text


def test_a_group_may_read_the_file_and_nobody_else(tokens):
    tokens.chmod(0o640)
    revoke_token(tokens, "shop")
    assert tokens.stat().st_mode & 0o777 == 0o640
    tokens.chmod(0o644)
    with pytest.raises(BadInput, match="open to other users"):
        read_tokens(tokens)


def test_no_change_is_lost_to_another_at_the_same_time(tokens):
    names = [f"app{number}" for number in range(24)]
    with ThreadPoolExecutor(8) as pool:
        added = pool.map(lambda name: add_token(tokens, name, "chat", None), names)
        revoke_token(tokens, "shop")
        assert len(list(added)) == len(names)
    assert {each.name for each in read_tokens(tokens)} == set(names)


def test_a_full_file_takes_no_more(tokens, monkeypatch):
    monkeypatch.setattr(token_file, "MAX_TOKENS", 1)
    with pytest.raises(BadInput, match="1 tokens at most"):
        add_token(tokens, "a", "chat", None)


def test_serve_needs_some_token(cli, tmp_path):
    assert "--token-file, --tokens or both" in cli("serve").err
    assert "cannot use the tokens" in cli("serve", "--tokens", tmp_path / "missing").err
