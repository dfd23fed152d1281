"""docs/settings.md has every setting, with its real default."""

import re

import pytest
from msgspec import NODEFAULT, structs

from receiver.settings import Forward, Jwt, OAuth, Settings, Source
from receiver.settings.loading import TableReader
from tests.support import ROOT

TABLES = {
    "`[sources.NAME]`": Source,
    "`jwt`": Jwt,
    "`agent_oauth`": OAuth,
    "`[forward.NAME]`": Forward,
}
NOT_KEYS = {"sources", "forward", "no_auth", "unset"}


def documented(kind):
    """The keys in the tables about `kind`, each with the text of its default."""
    found, current = {}, Settings
    for line in (ROOT / "docs" / "settings.md").read_text().splitlines():
        if heading := re.fullmatch("#+ (.*)", line):
            current = TABLES.get(heading[1], Settings)
        elif line.startswith("| `") and current is kind:
            keys, defaults = line.split("|")[1:3]
            names = re.findall("`(.*?)`", keys)
            texts = re.findall("`(.*?)`", defaults) or [defaults.strip()] * len(names)
            found |= zip(names, texts, strict=True)
    return found


@pytest.mark.parametrize("kind", [Settings, *TABLES.values()])
def test_the_keys_and_defaults_are_those_of_the_model(kind):
    fields = {field.name: field for field in structs.fields(kind) if field.name not in NOT_KEYS}
    defaults = documented(kind)
    assert defaults.keys() == fields.keys()
    for name, text in defaults.items():
        field = fields[name]
        if text == "required":
            assert field.required, name
        elif text == "":
            assert not field.required, name
            assert field.default in (None, (), NODEFAULT), name
        else:
            written = {"true": True, "false": False}.get(text, text)
            read = TableReader("docs", {}).fields(kind, {name: written})
            assert read == {name: field.default}, name
