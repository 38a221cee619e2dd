"""`serve`."""

import re
from contextlib import ExitStack
from pathlib import Path

import click

from replaycert.daemon.settings import DaemonSettings
from replaycert.terminal import options
from replaycert.terminal.records import with_records

SECONDS = click.FloatRange(0, 10**7, min_open=True)
MOST_DAYS = 36_500
ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://([a-z0-9._-]+|\[[0-9a-f:]+\])(:[0-9]+)?")
DEFAULT_PORTS = {"http": ":80", "https": ":443"}


def as_origin(text: str) -> str:
    """As a browser writes it. Any other spelling would match no request."""
    origin = text.lower().removesuffix("/")
    if not ORIGIN.fullmatch(origin):
        raise ValueError(f"{text!r} is not one origin, such as https://app.example.com:8443")
    scheme = origin.partition(":")[0]
    return origin.removesuffix(DEFAULT_PORTS.get(scheme, ""))


def as_days(text: str) -> float:
    try:
        days = float(text)
    except ValueError:
        raise ValueError(f"give a number of days, such as 30, and not {text!r}") from None
    if not 0 < days <= MOST_DAYS:
        raise ValueError(f"give more than 0 days, and {MOST_DAYS:,} at most")
    return days


@click.command(context_settings={"show_default": True})
@click.option(
    "--port", type=click.IntRange(0, 65535), default=DaemonSettings.port, help="0 takes a free one."
)
@click.option("--host", default=DaemonSettings.host, help="The address to listen on.")
@click.option(
    "--allow-host",
    "allowed_hosts",
    metavar="NAME",
    multiple=True,
    help="Another name that a request's Host header may hold.",
)
@click.option(
    "--allow-origin",
    "allowed_origins",
    type=as_origin,
    metavar="ORIGIN",
    multiple=True,
    help="A site whose pages may call this daemon (CORS), such as http://localhost:3000. "
    "Give one flag for each: there is no wildcard.",
)
@click.option(
    "--token-file",
    type=options.FILE,
    help="The operator's bearer token, which may do anything. It is made if it is missing.",
)
@click.option(
    "--tokens",
    "tokens_file",
    type=options.FILE,
    help="Named tokens, each with a scope, as `token add` writes them. "
    "Beside --token-file, it is made if it is missing.",
)
@options.model
@click.option(
    "--protocol",
    "protocols",
    metavar="NAME",
    multiple=True,
    default=["default"],
    help="Enable a protocol, by name or file. The first is for requests that name none.",
)
@click.option(
    "--policy",
    "policy_file",
    type=options.FILE,
    help="Hold every reply to this TOML file, unless its token has a policy of its own.",
)
@click.option(
    "--queue",
    type=click.IntRange(1),
    default=DaemonSettings.queue,
    help="Requests that may be running or waiting.",
)
@click.option(
    "--max-rows",
    type=click.IntRange(1),
    default=DaemonSettings.max_rows,
    help="Tokens that a target and its candidates may take, counting shared prefixes once. "
    "A gradient over them holds up every other request.",
)
@click.option(
    "--deadline",
    type=SECONDS,
    metavar="SECONDS",
    default=DaemonSettings.deadline,
    help="For a request that names none. Each segment renews it.",
)
@click.option(
    "--max-deadline",
    type=SECONDS,
    metavar="SECONDS",
    default=DaemonSettings.max_deadline,
    help="The longest deadline that a request may name, or be renewed to.",
)
@click.option(
    "--drain",
    type=SECONDS,
    metavar="SECONDS",
    default=DaemonSettings.drain,
    help="How long searches may go on after SIGTERM.",
)
@click.option(
    "--recheck",
    type=SECONDS,
    metavar="SECONDS",
    default=DaemonSettings.recheck,
    help="How often the weights are rehashed.",
)
@click.option(
    "--retain",
    type=as_days,
    metavar="DAYS",
    help="Erase each run's text and evidence this long after it started.",
)
@click.option(
    "--cache-mb", type=click.IntRange(0), default=1024, help="The memory for the prefix cache."
)
@options.device
@options.store
@options.key_file
@with_records
def serve(
    settings: DaemonSettings,
    token_file: Path | None,
    tokens_file: Path | None,
    model: str,
    revision: str | None,
    protocols: tuple[str, ...],
    policy_file: Path | None,
    cache_mb: int,
    device: str,
    log: options.StoreOptions,
) -> None:
    """Keep the model warm, and chat, certify and commit over HTTP.

    SIGHUP reads the tokens and the policies again.

    \b
    Example:
      replaycert serve --port 8765 --token-file token --policy policy.toml
    """
    from replaycert.audit.path_lock import require_platform
    from replaycert.daemon.access import AccessFiles
    from replaycert.daemon.hangups import SighupListener
    from replaycert.daemon.listener import listen
    from replaycert.formats.protocol_file import load_protocol

    require_platform()
    if not (token_file or tokens_file):
        raise click.UsageError("give --token-file, --tokens or both")
    enabled = [load_protocol(name) for name in protocols]
    files = AccessFiles(token_file, tokens_file, policy_file)
    with ExitStack() as stack:
        hangups = stack.enter_context(SighupListener())
        files.create_missing()
        access = files.read()
        listener = stack.enter_context(listen(settings.host, settings.port))
        from replaycert.daemon.server import Daemon
        from replaycert.model.source import silence_loading
        from replaycert.runtime.diagnostics import log_only_json
        from replaycert.runtime.service import Service

        silence_loading()
        budget = cache_mb * 2**20
        with Service(
            model,
            revision=revision,
            store=log.store,
            device=device,
            key_file=log.key_file,
            cache_bytes=budget,
        ) as service:
            daemon = Daemon(service, listener, access, settings, enabled)
            log_only_json()
            with hangups.answered_by(lambda: daemon.reload(files)):
                daemon.serve_until_drained()
