"""Writes docs/api.md from the public names and their docstrings. `make docs` runs it."""

import dataclasses
import enum
import inspect
import re

import msgspec

import receiver
import receiver.testing
from tests.support import ROOT

PAGE = ROOT / "docs" / "api.md"
INTRODUCTION = """# API reference

These names and [`Guard`](how-to/guard-an-agent.md) are public. Others may change in any release.
Tasks, updates, artifacts, messages and parts also have `to_dict()`, which gives A2A 1.0 JSON.
"""
INTERNAL = {"handlers"}
# Listed first. The other names follow in alphabetical order, with the errors last.
FIRST = [
    "Receiver",
    "Router",
    "Run",
    "Task",
    "Update",
    "StatusUpdate",
    "ArtifactUpdate",
    "MessageUpdate",
    "Harness",
]
# The rest of these docstrings is on another page, so the reference has a link in its place.
EXPLAINED_IN = {
    "Receiver.sync": "how-to/django.md",
    "Receiver.dashboard": "dashboard.md#access",
    "Receiver.enqueue": "how-to/django.md#send-in-your-transaction",
    "Receiver.reply": "agents.md#reply",
    "Receiver.erase": "commands.md#erasing",
    "Router.on_status": "handlers.md#parameters",
    "Router.on_overdue": "how-to/join-several-tasks.md#deadlines",
    "Router.on_failure": "handlers.md#parameters",
    "Router.on_send_failure": "handlers.md#parameters",
    "Router.on_batch_done": "handlers.md#parameters",
    "Run.write_on_success": "how-to/write-an-effect-once.md",
    "Run.reply": "agents.md#reply",
    "Task.text": "handlers.md#the-answer",
}


def public_names(module):
    def place(name):
        value = getattr(module, name)
        is_error = inspect.isclass(value) and issubclass(value, BaseException)
        return is_error, FIRST.index(name) if name in FIRST else len(FIRST), name

    return {name: getattr(module, name) for name in sorted(module.__all__, key=place)}


def members(cls):
    """The methods and properties that the class itself defines."""
    for name in vars(cls):
        value = getattr(cls, name, None)
        function = getattr(value, "fget", None) or getattr(value, "func", None) or value
        is_function = inspect.isfunction(function) or inspect.ismethod(function)
        if is_function and name[0] != "_" and name not in INTERNAL:
            yield name, function, function is not value


def type_name(annotation):
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    return re.sub(r"\b(\w+\.)+|~", "", text)


def signature(name, function):
    """Parameters with their defaults, and the result's type. An editor shows the other types."""
    full = inspect.signature(function)
    shown = [
        each.replace(annotation=each.empty)
        for each in full.parameters.values()
        if each.name not in ("self", "mistaken")
    ]
    text = re.sub("<object .*?>|Ellipsis", "...", f"{name}{inspect.Signature(shown)}")
    result = type_name(full.return_annotation)
    if full.return_annotation is not full.empty and not result.startswith(("None", "Callable")):
        text += f" -> {result}"
    return f"await {text}" if inspect.iscoroutinefunction(function) else text


def list_item(function):
    """A member's docstring as the text of one item of a list."""
    text = inspect.getdoc(function)
    if page := EXPLAINED_IN.get(function.__qualname__):
        text = text.partition("\n\n")[0] + f" [More]({page})."
    text = re.sub(r"Raises:\s+(\w+): ", r"It raises `\1`: ", text)
    text = re.sub(r"\s*\n(?!\n?- )\s*", " ", text)
    return re.sub(r"\s*\n- ", "\n  - ", text)


def field_names(cls):
    if issubclass(cls, msgspec.Struct):
        inherited = getattr(cls.__base__, "__struct_fields__", ())
        return [each for each in cls.__struct_fields__ if each not in inherited]
    return [each.name for each in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []


def describe(name, value):
    if not inspect.isclass(value):
        return [f"`{signature(name, value)}`", inspect.getdoc(value)]
    text = inspect.cleandoc(value.__doc__).replace("Attributes:\n", "")
    blocks = [re.sub(r"(?m)^    (\w+): ", r"- `\1`: ", text).replace("\n        ", "\n  ")]
    if issubclass(value, enum.Enum):
        blocks.append(", ".join(f"`{each}`" for each in value))
    elif fields := field_names(value):
        if any(f"`{each}`" not in text and f" {each}: " not in text for each in fields):
            unlisted = [f"`{each}`" for each in fields if f"- `{each}`" not in blocks[0]]
            label = "Fields" if len(unlisted) == len(fields) else "Other fields"
            blocks.append(f"{label}: {', '.join(unlisted)}")
    elif "__init__" in vars(value) and name not in ("Run", "Router"):
        blocks.insert(0, f"`{signature(name, value.__init__)}`")
    listed = [
        f"- `{member if is_property else signature(member, function)}`: {list_item(function)}"
        for member, function, is_property in members(value)
        if function.__doc__ and member != "to_dict" and not hasattr(value.__base__, member)
    ]
    return [*blocks, "\n".join(listed)] if listed else blocks


def render():
    blocks = [INTRODUCTION.strip()]
    for module in (receiver, receiver.testing):
        blocks.append(f"## The module {module.__name__}")
        for name, value in public_names(module).items():
            blocks += [f"### {name}", *describe(name, value)]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
