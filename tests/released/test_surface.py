"""Every name, parameter, command and flag of the release is still there.

The routes are compared in test_daemon.py, which has a daemon to ask.
"""

from operator import attrgetter

import pytest

import replaycert
from tests.released.frozen import SURFACE, arguments_of, flags_of, parameters_of

pytestmark = pytest.mark.slow

# Callers are given these and do not make them, so they may gain a field that has no default.
RESULTS = "Certificate", "Outcome", "StudyReport", "Summary"


def test_every_name_is_still_public():
    assert set(SURFACE["names"]) - set(replaycert.__all__) == set()


@pytest.mark.parametrize("name", SURFACE["callables"])
def test_a_callable_keeps_the_order_of_its_positional_parameters(name):
    released = positional(SURFACE["callables"][name])
    today = positional(parameters_of(attrgetter(name)(replaycert)))
    assert today[: len(released)] == released


@pytest.mark.parametrize("name", SURFACE["callables"])
def test_a_callable_takes_every_keyword_that_it_took(name):
    today = parameters_of(attrgetter(name)(replaycert))
    for parameter, kind in SURFACE["callables"][name].items():
        if kind == "keyword_only optional" and parameter not in today:
            # The other modules pass each keyword that `**options` could hide.
            assert "var_keyword" in today.values(), f"{parameter} is gone"
        else:
            assert parameter in today, f"{parameter} is gone"
            assert "keyword" in today[parameter], f"{parameter} is {today[parameter]}"


@pytest.mark.parametrize("name", [name for name in SURFACE["callables"] if name not in RESULTS])
def test_a_callable_needs_no_more_than_it_needed(name):
    today = parameters_of(attrgetter(name)(replaycert))
    assert required(today) - required(SURFACE["callables"][name]) == set()


@pytest.mark.parametrize("command", SURFACE["commands"])
def test_a_command_keeps_its_flags(command, cli):
    done = cli(*command.split()[1:], "--help")
    assert done.code == 0, done.err
    assert set(SURFACE["commands"][command]["flags"]) - set(flags_of(done.out)) == set()


@pytest.mark.parametrize("command", SURFACE["commands"])
def test_a_command_keeps_its_arguments(command, cli):
    done = cli(*command.split()[1:], "-h")
    assert done.code == 0, done.err
    released, today = SURFACE["commands"][command]["arguments"], arguments_of(done.out)
    assert len(today) >= len(released), today
    # What the help calls an argument is free to change. Whether it may be left out is not.
    for place, argument in enumerate(today):
        if place >= len(released) or released[place].startswith("["):
            assert argument.startswith("["), f"{argument} has become necessary"


def positional(parameters):
    return [name for name, kind in parameters.items() if kind.startswith("positional")]


def required(parameters):
    kinds = "positional_only", "positional_or_keyword", "keyword_only"
    return {name for name, kind in parameters.items() if kind in kinds}
