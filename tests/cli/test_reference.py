"""docs/commands.md has every command, with its real options."""

import re

import click

from receiver.cli import receiver
from tests.support import ROOT

PAGE = (ROOT / "docs" / "commands.md").read_text()
OPTION = r"--[a-z-]+"
COMMON = set(re.findall(OPTION, "".join(re.findall(r"(?m)^\| (`--.*?) \|", PAGE))))


def options(command):
    declared = [each for each in command.params if isinstance(each, click.Option)]
    return {name for each in declared if not each.hidden for name in each.opts if "--" in name}


def test_each_command_has_a_row_with_its_options():
    rows = re.findall(r"(?m)^\| `([a-z][a-z-]*)(.*?)` \|", PAGE)
    documented = {name: set(re.findall(OPTION, rest)) for name, rest in rows}
    commands = {name: command for name, command in receiver.commands.items() if not command.hidden}
    assert documented == {name: options(command) - COMMON for name, command in commands.items()}


def test_the_common_options_exist():
    assert set().union(*map(options, receiver.commands.values())) >= COMMON


def test_the_examples_use_real_commands_and_options():
    examples = re.findall(r"(?m)(?:^|`)receiver ([a-z][a-z-]*)([^`#\n]*)", PAGE)
    assert examples
    for name, rest in examples:
        assert set(re.findall(OPTION, rest)) <= options(receiver.commands[name])
