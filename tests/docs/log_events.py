"""The log events that the source emits, found by reading it."""

import ast

from tests.support import ROOT

LEVELS = ("info", "warning", "error")


def in_source():
    """The names that are written out in a call of `log`, or assigned to `event` for one."""
    names = set()
    for path in (ROOT / "receiver").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            match node:
                case ast.Call(ast.Attribute(ast.Name("log"), level), [name, *_]) if level in LEVELS:
                    pass
                case ast.Call(ast.Name("_ErrorLog"), [name]):
                    pass
                case ast.Assign([ast.Name("event")], name):
                    pass
                case _:
                    continue
            choices = [name.body, name.orelse] if isinstance(name, ast.IfExp) else [name]
            names |= {each.value for each in choices if isinstance(each, ast.Constant)}
    return names
