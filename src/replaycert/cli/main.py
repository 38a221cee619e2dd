"""The `replaycert` command: its commands, and how an error becomes a message and an exit code."""

import io
import logging
import sys
from collections.abc import Sequence
from typing import NoReturn

import click

from replaycert.cli import log, log_erase, policy, receipt, runs, serve, study, token, topic, verify
from replaycert.errors import BadInput, BadRows, EvidenceError, ReplayCertError, Unavailable
from replaycert.terminal.output import BAD_INPUT, FAILED, print_json, printable
from replaycert.terminal.repeats import refuse_repeats

INTERRUPTED = 130


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="replaycert")
def replaycert() -> None:
    """Steer a frozen language model, and admit the write only after replay proves it.

    \b
    Example:
      replaycert run --prompt "The capital of Australia is" --target Canberra --candidate Sydney

    \b
    Exit codes:
      0  success
      2  bad input, or no answer from a daemon
      3  abstained, rejected, Fail or inconclusive
      4  failed closed, Invalid, or verification failed
    """


for command in (
    runs.run,
    runs.certify,
    runs.commit,
    study.study,
    serve.serve,
    policy.policy,
    topic.topic,
    token.token,
    log.log,
    verify.verify,
):
    replaycert.add_command(command)
log.log.add_command(log_erase.erase)
log.log.add_command(receipt.receipt)
study.add_studies(replaycert)
refuse_repeats(replaycert)


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a reply may hold what its encoding lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        sys.exit(replaycert.main(arguments, "replaycert", standalone_mode=False) or 0)
    except click.ClickException as error:
        error.show()
        _fail(arguments, BAD_INPUT, {"error": error.format_message()})
    except ReplayCertError as error:
        logging.getLogger("replaycert").debug("traceback", exc_info=True)
        lines = error.lines if isinstance(error, BadRows) else [str(error)]
        click.echo("Error: " + "\n  ".join(map(printable, lines)), err=True)
        details: dict[str, object] = {}
        if isinstance(error, EvidenceError):
            details = {"status": "failed", "check": error.check, "entry": error.entry}
        code = BAD_INPUT if isinstance(error, BadInput | Unavailable) else FAILED
        _fail(arguments, code, {"error": str(error), **details})
    except ModuleNotFoundError as error:  # an auditor's install, or a missing extra
        message = f"This needs the package {error.name}, which is not installed."
        click.echo(message, err=True)
        _fail(arguments, BAD_INPUT, {"error": message})
    except click.Abort:
        click.echo("Interrupted.", err=True)
        _fail(arguments, INTERRUPTED, {"error": "interrupted"})


def _fail(arguments: list[str], code: int, document: dict[str, object]) -> NoReturn:
    if "--json" in arguments:
        print_json(document)
    sys.exit(code)
