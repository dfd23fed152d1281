"""Deciding what an agent's answer is, and what its question is.

Beside its answer, an agent may send its model's thoughts, tool calls and their results. `_SIGNS`
has all that is particular to a framework. The rules below it hold for every agent.
"""

import re
from collections.abc import Iterable, Sequence
from enum import Enum, auto
from itertools import pairwise
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from receiver.errors import InvalidPayload
from receiver.protocol import jsontext
from receiver.protocol.content import Json, Part, join_text


class _Is(Enum):
    THOUGHT = auto()
    TOOL_CALL = auto()
    TOOL_RESULT = auto()
    QUESTION = auto()
    WRAPPER = auto()  # data with one key, whose value is the answer
    STOCK_PHRASE = auto()
    AUTHOR = auto()  # names one of several agents that share a task


# Where to look, what stands there, and what that means.
_SIGNS: dict[tuple[str, object], _Is] = {
    # Google ADK
    ("metadata.adk_thought", True): _Is.THOUGHT,
    ("metadata.adk_type", "function_call"): _Is.TOOL_CALL,
    ("metadata.adk_type", "tool_call"): _Is.TOOL_CALL,
    ("metadata.adk_type", "executable_code"): _Is.TOOL_CALL,
    ("metadata.adk_type", "function_response"): _Is.TOOL_RESULT,
    ("metadata.adk_type", "tool_response"): _Is.TOOL_RESULT,
    ("metadata.adk_type", "code_execution_result"): _Is.TOOL_RESULT,
    ("artifact's metadata key", "adk_author"): _Is.AUTHOR,
    # AG2
    ("media type", "application/vnd.ag2.tool-call+json"): _Is.TOOL_CALL,
    ("media type", "application/vnd.ag2.tool-result+json"): _Is.TOOL_RESULT,
    # fasta2a
    ("metadata.type", "thinking"): _Is.THOUGHT,
    ("artifact name, data key, metadata key", ("result", "result", "json_schema")): _Is.WRAPPER,
    # LangGraph
    ("data key", "tool_results"): _Is.TOOL_RESULT,
    ("artifact name", "Interrupt"): _Is.QUESTION,
    ("status text", "Task completed successfully"): _Is.STOCK_PHRASE,
}
_WORDING_KEYS = ("question", "message", "prompt", "hint", "text", "description")
_CODE_BLOCK = re.compile(r"```(?:json)?[ \t]*\r?\n(.*)```", re.DOTALL | re.IGNORECASE)


class Said(Struct, frozen=True, kw_only=True):
    """What one artifact or message says. A further chunk costs only its own parts."""

    all_text: str = ""
    visible_text: str = ""  # without thoughts and tools' own text
    text: str = ""  # and without what only announces a tool call
    data: Part | None = None  # the last
    files: tuple[Part, ...] = ()
    call: Part | None = None  # the last tool call, unless its result has followed
    uses_tool: bool = False
    name: str | None = None  # of an artifact
    author: object = None

    @classmethod
    def of(cls, parts: Sequence[Part]) -> "Said":
        return NOTHING.followed_by(parts)

    @property
    def is_empty(self) -> bool:
        return not (self.text or self.data or self.files or self.uses_tool)

    @property
    def is_question(self) -> bool:
        return _sign("artifact name", self.name) is _Is.QUESTION

    def in_artifact(self, name: str | None, metadata: Json) -> "Said":
        keys = (key for key in metadata if _sign("artifact's metadata key", key) is _Is.AUTHOR)
        return replace(self, name=name, author=next(map(metadata.get, keys), None))

    def in_status(self) -> "Said":
        is_stock = _sign("status text", self.text) is _Is.STOCK_PHRASE
        return replace(self, text="") if is_stock else self

    def followed_by(self, parts: Sequence[Part]) -> "Said":
        text, data, call, uses_tool = self.text, self.data, self.call, self.uses_tool
        visible: list[Part] = []
        answering: list[Part] = []
        files: list[Part] = []
        for part in parts:
            meaning = _meaning(part)
            if meaning is _Is.TOOL_CALL:
                text, answering, call, uses_tool = "", [], part, True
            elif meaning is _Is.TOOL_RESULT:
                call, uses_tool = None, True
            elif meaning is None:
                visible.append(part)
                if call is None:
                    answering.append(part)
                if part.data is not None:
                    data = part
                if part.raw or part.url or (part.raw is not None and part.filename):
                    files.append(part)
        # As long as the three texts are the same, they are one string.
        all_text = visible_text = join_text(parts, self.all_text)
        if self.visible_text is not self.all_text or len(visible) < len(parts):
            visible_text = join_text(visible, self.visible_text)
        return replace(
            self,
            all_text=all_text,
            visible_text=visible_text,
            text=join_text(answering, text) if uses_tool else visible_text,
            data=data,
            files=self.files + tuple(files),
            call=call,
            uses_tool=uses_tool,
        )


NOTHING = Said()


class Answer(Struct, frozen=True, kw_only=True):
    text: str
    data: Part | None
    files: tuple[Part, ...]
    is_settled: bool  # the agent's earlier messages do not matter

    def value(self) -> Any:
        """The data, or else the text as JSON. Models like to put that in a code block."""
        if self.data:
            return self.data.data
        block = _CODE_BLOCK.fullmatch(self.text.strip())
        try:
            return jsontext.loads(block[1] if block else self.text)
        except InvalidPayload as error:
            problem = str(error).removeprefix("the body ")
            raise InvalidPayload(f"the answer has no data part, and its text {problem}") from None


def find_answer(artifacts: Sequence[Said], status: Said, last_message: Said) -> Answer:
    """The answer is in the artifacts, else in the status, else in the agent's last message."""
    kept = [each for each in artifacts if not (each.is_empty or each.is_question)]
    result = Said(
        text=_joined(kept),
        data=next((_unwrapped(each.data, each.name) for each in reversed(kept) if each.data), None),
        files=tuple(file for each in kept for file in each.files),
    )
    is_settled = bool(result.text or result.data or status.text)
    places = (result, status) if is_settled else (result, status, last_message)
    return Answer(
        text=next((place.text for place in places if place.text), ""),
        data=next((place.data for place in places if place.text or place.data), None),
        files=next((place.files for place in places if place.files), ()),
        is_settled=is_settled,
    )


def find_question(artifacts: Sequence[Said], status: Said, last_message: Said) -> tuple[str, Any]:
    """The text and data of a waiting task's question. `artifacts` are those since the last one."""
    marked = [each for each in artifacts if each.is_question]
    places = (*marked[-1:], status, *reversed(artifacts))
    said = next((each for each in places if not each.is_empty), last_message)
    part, key = (said.call, "args") if said.call else (said.data, "value" if marked else None)
    data = part and part.data
    data = data.get(key, data) if isinstance(data, dict) else data
    text = said.text or _wording(data) or said.visible_text or status.text
    return text, None if data == text else data


def _wording(question: Any) -> str:
    """The words for a person in a question that is data: under a usual key, or its only text."""
    if not isinstance(question, dict):
        return question if isinstance(question, str) else ""
    inner = [value for value in question.values() if isinstance(value, dict)]
    named = (each.get(key) for each in (question, *inner) for key in _WORDING_KEYS)
    only = question.values() if len(question) == 1 else ()
    return next((each for each in (*named, *only) if each and isinstance(each, str)), "")


def _joined(artifacts: Sequence[Said]) -> str:
    """Their texts. One that its author's tool call follows only announces it, unless it is last."""
    texts = [(one, after) for one, after in pairwise([*artifacts, NOTHING]) if one.text]
    return "\n".join(
        one.text
        for number, (one, after) in enumerate(texts, 1)
        if number == len(texts)
        or not (after.call and not after.visible_text and after.author in (None, one.author))
    )


def _unwrapped(part: Part, artifact_name: str | None) -> Part:
    key = _only_key(part.data)
    signs = ((artifact_name, key, each) for each in part.metadata)
    if any(_sign("artifact name, data key, metadata key", each) is _Is.WRAPPER for each in signs):
        return Part(data=part.data[key])
    return part


def _meaning(part: Part) -> _Is | None:
    if part.data is None and not part.metadata:
        return None
    places: Iterable[tuple[str, object]] = (
        *((f"metadata.{key}", value) for key, value in part.metadata.items()),
        ("media type", part.media_type),
        ("data key", _only_key(part.data)),
    )
    return next(filter(None, (_sign(where, value) for where, value in places)), None)


def _sign(where: str, value: object) -> _Is | None:
    return None if isinstance(value, dict | list) else _SIGNS.get((where, value))


def _only_key(data: object) -> str | None:
    return next(iter(data)) if isinstance(data, dict) and len(data) == 1 else None
