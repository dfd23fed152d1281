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

These names are public. Other modules and attributes may change in any release. Tasks, updates,
artifacts, messages and parts also have `to_dict()`, which gives their content as A2A 1.0 JSON.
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
        if inspect.isfunction(function) and name[0] != "_" and name not in INTERNAL:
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


def one_paragraph(function):
    return " ".join((inspect.getdoc(function) or "").split())


def describe(name, value):
    if not inspect.isclass(value):
        return [f"`{signature(name, value)}`", inspect.getdoc(value)]
    blocks = []
    if issubclass(value, enum.Enum):
        blocks.append(", ".join(f"`{each}`" for each in value))
    elif issubclass(value, msgspec.Struct):
        inherited = getattr(value.__base__, "__struct_fields__", ())
        fields = [each for each in value.__struct_fields__ if each not in inherited]
        blocks.append("Fields: " + ", ".join(f"`{each}`" for each in fields))
    elif dataclasses.is_dataclass(value):
        blocks.append("Fields: " + ", ".join(f"`{e.name}`" for e in dataclasses.fields(value)))
    elif "__init__" in vars(value) and name not in ("Run", "Router"):
        blocks.append(f"`{signature(name, value.__init__)}`")
    text = inspect.cleandoc(value.__doc__).replace("Attributes:\n", "")
    blocks.append(re.sub(r"(?m)^    (\w+): ", r"- `\1`: ", text).replace("\n        ", "\n  "))
    listed = [
        f"- `{member if is_property else signature(member, function)}`: {one_paragraph(function)}"
        for member, function, is_property in members(value)
        if function.__doc__ and member != "to_dict"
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
