import pytest
from typer.testing import CliRunner

from otel_loopguard._commands.app import app


def help_of(*command):
    result = CliRunner().invoke(app, [*command, "--help"])
    assert result.exit_code == 0
    return result.output


def test_commands_are_listed_in_groups_with_the_runner_last():
    text = help_of()
    order = [
        text.index(each) for each in ("Start here", " doctor ", "Coding agents", "Loops around a command", " eval ")
    ]
    assert order == sorted(order)


@pytest.mark.parametrize("command", [(), ("replay",), ("schedule", "install")])
def test_a_flag_shows_no_type(command):
    assert "bool" not in help_of(*command).lower()


def test_a_misspelt_command_is_an_error_that_names_it():
    result = CliRunner().invoke(app, ["statu"])
    assert (result.exit_code, "statu" in result.output) == (2, True)
