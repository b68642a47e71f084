"""Puts marks around the user's strings, to see where a template writes each and which it drops."""

import re
from collections.abc import Iterator
from itertools import accumulate
from typing import Any, NamedTuple

from .conversation import (
    REASONING_KEYS,
    SHOWN_KEYS,
    TOOL_ROLES,
    Message,
    function_of,
    with_function,
)

# ASCII, which JSON leaves as it is, and no letters, whose case a template may change.
SIGN = "!~73915~"
# A mark with these in it is spoilt, and so missed, if a template quotes it as JSON or Python.
QUOTES = "'\""
MARK = re.compile(f"{SIGN}(\\d+)(?:{QUOTES})?~")
TAG = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]{3,}\]|\[\|\w+\|\]|◁/?think▷")
END_OF_REASONING = re.compile(r"</[\w:]*(think|thought|reason)\w*>|\[/THINK\]|◁/think▷|<channel\|>")
BLOCK_START, BLOCK_END, STAND_IN, FIRST_DATUM = range(4)
GENERATION_TAG = re.compile(r"\{%([-+]?)\s*(end)?generation\s*([-+]?)%\}")


class Datum(NamedTuple):
    """Marks of which one at least must show."""

    marks: range
    message: int | None  # its index
    what: str


def mark(number: int, quotes: str = "") -> str:
    return f"{SIGN}{number}{quotes}~"


def mark_generation_blocks(source: str) -> str:
    """The empty `if` takes over the tag's control of white space on the side of the mark."""

    def marked(tag: re.Match[str]) -> str:
        left, is_end, right = tag.groups()
        if is_end:
            return f"{{%{left} if 0 %}}{{% endif %}}{mark(BLOCK_END)}{{% endgeneration {right}%}}"
        return f"{{%{left} generation %}}{mark(BLOCK_START)}{{% if 0 %}}{{% endif {right}%}}"

    return GENERATION_TAG.sub(marked, source)


class MarkedText:
    """A rendering without its marks, and where they were."""

    def __init__(self, rendering: str) -> None:
        parts = MARK.split(rendering)
        self.text = "".join(parts[::2])
        self.numbers = list(map(int, parts[1::2]))
        self.places = list(accumulate(map(len, parts[:-1:2])))

    def data(self) -> Iterator[tuple[int, int]]:
        """The number and place of each mark, but for those of generation blocks."""
        return (pair for pair in zip(self.numbers, self.places, strict=True) if pair[0] > BLOCK_END)

    def tail(self) -> str:
        return self.text[max((place for _, place in self.data()), default=0) :]


class MarkedConversation:
    """Marks go inside white space and inside the template's own tags, since templates trim the one
    and split at the other. Without its marks, the rendering is then nearly always the real one."""

    def __init__(self, messages: list[Message], variables: dict[str, Any], source: str) -> None:
        self.source = source
        self.data: list[Datum] = []
        self.owners: list[int | None] = [None] * FIRST_DATUM  # each mark's message
        self.index: int | None = None
        self.variables = dict(variables)
        for key in ("tools", "documents"):
            if isinstance(variables.get(key), list):
                self.variables[key] = [self._listed(item, key) for item in variables[key]]
        self.messages = []
        for self.index, message in enumerate(messages):
            self.messages.append(self._message(message))

    def _next_mark(self, quotes: str = "") -> str:
        self.owners.append(self.index)
        return mark(len(self.owners) - 1, quotes)

    def _around(self, text: str, what: str | None, quotes: str = "") -> str:
        if not (core := text.strip()):
            return text
        first, start = len(self.owners), len(text) - len(text.lstrip())
        if what:  # both marks, since a template might cut the text short
            self.data += [Datum(range(n, n + 1), self.index, what) for n in (first, first + 1)]
        opening, closing = self._next_mark(quotes), self._next_mark(quotes)
        return f"{text[:start]}{opening}{core}{closing}{text[start + len(core) :]}"

    def _content(self, text: str, role: str, quotes: str = "") -> str:
        tags = [tag for tag in TAG.finditer(text) if tag[0] in self.source]
        if not tags:
            return self._around(text, "text", quotes)
        ends = [tag.end() for tag in tags if END_OF_REASONING.fullmatch(tag[0])]
        reasoning_ends = ends[-1] if ends and role == "assistant" else 0
        marked, start = "", 0
        for tag in tags:
            what = "reasoning" if tag.start() < reasoning_ends else "text"
            marked += self._around(text[start : tag.start()], what, quotes) + tag[0]
            start = tag.end()
        return marked + self._around(text[start:], "text", quotes)

    def _message(self, message: Message) -> Message:
        marked, role, content = dict(message), message["role"], message.get("content")
        first = len(self.data)
        if isinstance(content, str):
            marked["content"] = self._content(content, role)
        elif content:
            texts = (self._content(part["text"], role, QUOTES) for part in content)
            marked["content"] = [{"type": "text", "text": text} for text in texts]
        has_text = any(datum.what == "text" for datum in self.data[first:])
        if calls := message.get("tool_calls"):
            marked["tool_calls"] = list(map(self._call, calls))
        elif not has_text and isinstance(content, str):  # an empty turn has a place too
            marked["content"] += self._next_mark()
        if len(message) > 2:
            texts_once = dict.fromkeys(message[key] for key in REASONING_KEYS if key in message)
            reasoning = {text: self._around(text, "reasoning") for text in texts_once}
            marked |= {key: reasoning[message[key]] for key in REASONING_KEYS if key in message}
            for key in filter(message.get, SHOWN_KEYS):
                given = message[key]
                is_list = isinstance(given, list)
                items = [self._listed(item, key) for item in (given if is_list else [given])]
                marked[key] = items if is_list else items[0]
            if "name" in message and role not in TOOL_ROLES:
                # A speaker's name belongs to the header, not to what is learned.
                index, self.index = self.index, None
                marked["name"] = self._around(message["name"], None)
                self.index = index
                if message["name"].strip():
                    self.data.append(Datum(range(len(self.owners))[-2:], index, "name"))
        return marked

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        function = function_of(call)
        changes: dict[str, Any] = {"name": self._around(function["name"], "tool_calls")}
        arguments, first = function.get("arguments"), len(self.owners)
        if isinstance(arguments, str):
            changes["arguments"] = self._around(arguments, "arguments", QUOTES)
        elif arguments:
            changes["arguments"] = self._strings(arguments, "arguments")
            if len(self.owners) == first and isinstance(arguments, dict):  # numbers take no marks
                pairs = arguments.items()
                changes["arguments"] = {self._around(k, "arguments"): v for k, v in pairs}
        return with_function(call, changes)

    def _strings(self, value: object, what: str | None) -> object:
        if isinstance(value, str):
            return self._around(value, what)
        if isinstance(value, dict):
            return {key: self._strings(item, what) for key, item in value.items()}
        if isinstance(value, list):
            return [self._strings(item, what) for item in value]
        return value

    def _listed(self, item: object, key: str) -> object:
        """A tool or a document, of which a template chooses what to show."""
        first = len(self.owners)
        if key in ("tools", "functions") and isinstance(item, dict):
            function = function_of(item)
            names = (name for name in ("name", "description") if name in function)
            item = with_function(item, {n: self._strings(function[n], None) for n in names})
        else:
            item = self._strings(item, None)
        if len(self.owners) > first:
            self.data.append(Datum(range(first, len(self.owners)), None, key))
        return item

    def missing(self, rendered: MarkedText) -> list[Datum]:
        shown = set(rendered.numbers)
        return [datum for datum in self.data if shown.isdisjoint(datum.marks)]
