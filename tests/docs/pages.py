"""Reads examples out of the docs, so that tests run the very text that people copy."""

import re
import textwrap


def examples(page, language):
    fenced = re.findall(rf"(?ms)^( *)```{language}\n(.*?)^\1```", page.read_text("utf-8"))
    return [textwrap.dedent(code) for _, code in fenced]
