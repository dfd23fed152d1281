"""The reference pages say what the code does."""

import inspect
import re

import pytest

import receiver
import receiver.testing
from receiver.ledger.runs.model import RunState
from tests.docs import api_reference, log_events
from tests.support import ROOT

PUBLIC = api_reference.public_names(receiver) | api_reference.public_names(receiver.testing)


def test_the_api_reference_is_current():
    assert api_reference.PAGE.read_text("utf-8") == api_reference.render(), "run `make docs`"


@pytest.mark.parametrize("name", PUBLIC)
def test_every_public_name_has_a_docstring(name):
    value = PUBLIC[name]
    assert value.__doc__
    if inspect.isclass(value):
        members = [member for member, _, _ in api_reference.members(value)]
        assert [each for each in members if not inspect.getdoc(getattr(value, each))] == []


def test_the_log_events_are_those_of_the_source():
    rows = re.findall(r"^\| `(\w+\.)` (.*)", (ROOT / "docs" / "logs.md").read_text(), re.M)
    listed = {prefix + name for prefix, rest in rows for name in re.findall(r"`(\w+)`", rest)}
    outcomes = set(RunState) - {RunState.PENDING, RunState.RUNNING, RunState.DISCARDED}
    composed = {"delivery.accepted", "delivery.duplicate", *(f"run.{each}" for each in outcomes)}
    assert listed == log_events.in_source() | composed


def test_the_run_states_are_all_listed():
    listed = re.findall(r"^\| `(\w+)` \|", (ROOT / "docs" / "guarantees.md").read_text(), re.M)
    assert listed[: len(RunState)] == list(RunState)
