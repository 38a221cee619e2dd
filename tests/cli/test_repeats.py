import click
import pytest

from tests.commands import every_command


def single_options():
    for path, command in every_command():
        for option in command.params:
            is_option = isinstance(option, click.Option)
            if is_option and not (option.multiple or option.count or option.is_flag):
                yield path, max(option.opts, key=len)


def test_no_command_takes_a_single_option_twice(cli):
    options = list(single_options())
    assert {(("serve",), "--policy"), (("run",), "--token-file")} <= set(options)
    assert (("study", "p3c", "run"), "--model") in options
    for path, name in options:
        done = cli(*path, name, "a", f"{name}=b", "--help")
        assert done.code == 2, (path, name)
        assert f"{name} takes one value, and is given 2 times" in done.err


def test_the_refusal_is_a_document_too(cli):
    done = cli("study", "p3c", "plan.toml", "--out", "a", "--out", "a", "--json")
    assert (done.code, done.json["error"]) == (2, "--out takes one value, and is given 2 times")


@pytest.mark.parametrize(
    "given",
    [
        ("--never", "a", "--never", "b"),
        ("--chat", "--chat", "-v", "-v"),
        ("--prompt", "--prompt"),  # the second is the first's value
    ],
)
def test_lists_flags_and_values_may_repeat(cli, given):
    assert cli("run", *given, "--help").code == 0
