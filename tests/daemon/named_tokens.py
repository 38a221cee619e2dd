"""A daemon whose tokens and policy are files, which a test may change and reload."""

from contextlib import contextmanager

from replaycert.audit.private_file import create_once
from replaycert.daemon.access import AccessFiles
from replaycert.formats.token_file import add_token
from tests.daemon.serving import TOKEN, in_thread
from tests.rules.asking import ROOMY

CHAT = "/v1/chat/completions"
HELLO = {"messages": [{"role": "user", "content": "the sky is"}], "max_tokens": 4}


def policy_text(name, *never, above=""):
    return f'name = "{name}"\n{above}\n[rule]\nnever = {list(never)}\nmax_tokens = 12\n'


def bearer(token, **headers):
    return {"Authorization": f"Bearer {token}"} | {
        name.replace("_", "-"): value for name, value in headers.items()
    }


@contextmanager
def with_tokens(model, folder, policy=None, **scopes):
    """`http.tokens` has each one by its name. `policy` is the text of the daemon's."""
    files = AccessFiles(folder / "token", folder / "tokens.json", policy and folder / "policy.toml")
    create_once(files.token_file, TOKEN)
    files.create_missing()
    if policy:
        files.policy_file.write_text(policy)
    tokens = {
        name: add_token(files.tokens_file, name, scope, None)[1] for name, scope in scopes.items()
    }
    with in_thread(model, folder / "store", files=files, first=ROOMY) as http:
        http.files, http.tokens = files, tokens | {"operator": TOKEN}
        http.reload = lambda: http.daemon.reload(files)
        yield http
