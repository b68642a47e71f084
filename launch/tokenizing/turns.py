"""Finds the characters of each assistant's turn, in a rendering with marks.

Between two messages' marks lies a gap of the template's own text. A turn starts in the gap before
it, where the prompt for that turn would end. It ends in the gap after it, where the conversation
would end if that turn were the last. Asking costs a rendering, so answers are kept by their gap:
a long conversation has few different ones.
"""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterable
from typing import NamedTuple

from .conversation import Message
from .errors import RecordError
from .marks import BLOCK_END, BLOCK_START, STAND_IN, TAG, MarkedConversation, MarkedText, mark

Render = Callable[[list[Message], bool], MarkedText]  # with or without the generation prompt
DIGITS_ALIKE = str.maketrans("123456789", "0" * 9)
SHORTEST_STOP_STRING = 3  # a closing quote or full stop would end answers early


class Turn(NamedTuple):
    start: int
    stop: int
    end_marker: str  # empty if none is learned


class Habits(NamedTuple):
    """What a template does in a plain exchange."""

    unasked_prompt: str  # which some end with, whoever spoke last
    closes_turns: bool  # if not, the model stops by writing the next turn's header
    closing: str


class TurnFinder:
    def __init__(self, added_tokens: Iterable[str], source: str) -> None:
        # Tokens that look like tags are found as such, which keeps the pattern short.
        odd = [token for token in added_tokens if token.strip() and not TAG.fullmatch(token)]
        odd.sort(key=len, reverse=True)
        self.marker = re.compile("|".join([*map(re.escape, odd), TAG.pattern]))
        self.word = re.compile(f"{self.marker.pattern}|\\w+|.", re.DOTALL)
        self.has_blocks = mark(BLOCK_START) in source
        self.forget()

    def forget(self) -> None:
        self.starts: dict[object, int] = {}
        self.ends: dict[object, tuple[int, str]] = {}
        self.habits: dict[str, Habits] = {}  # by the template's settings

    def find(
        self, marked: MarkedConversation, rendered: MarkedText, learned: set[int], render: Render
    ) -> list[Turn]:
        numbers, places = [STAND_IN], [0]
        firsts: dict[int, int] = {}
        lasts: dict[int, int] = {}
        seen = set()
        for number, place in rendered.data():
            owner = marked.owners[number] if number < len(marked.owners) else None
            # A template may repeat a call's name in the header of the tool's result.
            if owner in learned and owner is not None and number not in seen:
                seen.add(number)
                firsts.setdefault(owner, len(places))
                lasts[owner] = len(places)
            numbers.append(number)
            places.append(place)
        places.append(len(rendered.text))

        turns, messages = [], marked.messages
        settings = repr([pair for pair in marked.variables.items() if type(pair[1]) is not list])
        if settings not in self.habits:
            self.habits[settings] = self._find_habits(render)
        habits = self.habits[settings]
        for index, first in firsts.items():
            last = lasts[index]
            if any(marked.owners[n] not in (index, None) for n in numbers[first : last + 1]):
                if self.has_blocks:
                    continue
                raise RecordError(
                    "the chat template writes another message inside an assistant's turn; put "
                    "{% generation %} blocks around what to learn, and give it as --chat-template"
                )
            before = rendered.text[places[first - 1] : places[first]]
            key = settings, *_gap_key(before, messages, index - 1)
            if key not in self.starts:
                self.starts[key] = self._start_in(before, messages[:index], render)
            start = places[first - 1] + self.starts[key]
            after = rendered.text[places[last] : places[last + 1]]
            key = settings, *_gap_key(after, messages, index)
            if key not in self.ends:
                self.ends[key] = self._end_in(after, messages[: index + 1], render, habits)
            length, end_marker = self.ends[key]
            turns.append(Turn(start, places[last] + length, end_marker))
        return _blocks(marked, rendered, learned, turns) if self.has_blocks else turns

    def _shared(self, *texts: str) -> int:
        """The length of their common start, in whole words and tags."""
        length = 0
        for words in zip(*map(self.word.findall, texts), strict=False):
            if len(set(words)) > 1:
                break
            length += len(words[0])
        return length

    def _start_in(self, gap: str, earlier: list[Message], render: Render) -> int:
        prompt, unprompted = _tail(render, earlier, True), _tail(render, earlier, False)
        if prompt is not None and unprompted is not None and prompt != unprompted:
            start = self._shared(gap, prompt)
            # The turn before may be closed differently once it is not the last.
            header = prompt[self._shared(prompt, unprompted) :]
            if start < len(prompt) - len(header) and header in gap:
                return gap.rindex(header) + len(header)
            return start
        # With no generation prompt, the header is what comes before any plain answer.
        try:
            plain = render([*earlier, _stand_in("assistant")], False)
        except RecordError:
            return len(gap)
        places = [0, 0, *(place for _, place in plain.data())]
        header = plain.text[places[-2] : places[-1]]
        if prompt is not None and header.rstrip() == prompt.rstrip():
            header = prompt
        return self._shared(gap, header)

    def _find_habits(self, render: Render) -> Habits:
        exchange = [_stand_in("user"), _stand_in("assistant")]
        after_user = _tail(render, exchange[:1], False) or ""
        closed = self._first_marker_end(after_user)
        unasked = after_user[closed:] if closed and after_user[closed:].strip() else ""
        tail = _tail(render, exchange, False)
        closing = self._closing(tail or "", exchange, render, unasked).strip()
        return Habits(unasked, tail is None or bool(tail.strip()), closing)

    def _end_in(
        self, gap: str, so_far: list[Message], render: Render, habits: Habits
    ) -> tuple[int, str]:
        closing = self._closing(gap, so_far, render, habits.unasked_prompt)
        last_word = self.word.findall(closing)[-1] if closing else ""
        if habits.closes_turns and self.marker.fullmatch(last_word):
            return len(closing), last_word
        if len(habits.closing) >= SHORTEST_STOP_STRING and closing.endswith(habits.closing):
            return len(closing), habits.closing
        rest = gap[len(closing) :].lstrip()
        if following := self.marker.match(rest):
            return len(gap) - len(rest) + following.end(), following[0]
        return len(closing), ""

    def _closing(self, gap: str, so_far: list[Message], render: Render, unasked: str) -> str:
        """The start of the gap that is there whatever follows the turn."""
        found = (_tail(render, so_far, prompt) for prompt in (True, False))
        tails = [tail.removesuffix(unasked) for tail in found if tail is not None]
        length = self._shared(gap, *tails) if tails else self._first_marker_end(gap)
        return gap[:length].rstrip()

    def _first_marker_end(self, text: str) -> int:
        found = self.marker.search(text)
        return found.end() if found else 0


def _stand_in(role: str) -> Message:
    return {"role": role, "content": mark(STAND_IN)}


def _tail(render: Render, messages: list[Message], prompt: bool) -> str | None:
    try:
        return render(messages, prompt).tail()
    except RecordError:  # a template may refuse a part of what it accepts
        return None


def _gap_key(gap: str, messages: list[Message], index: int) -> tuple[object, ...]:
    """Of the gap after a message. Ids and counters differ in every gap, and mean nothing to it."""
    beside = messages[max(index, 0) : index + 2]
    for message in beside:
        if len(message) > 2 or "content" not in message:
            calls = message.get("tool_calls", ())
            for call_id in (message.get("tool_call_id"), *(call.get("id") for call in calls)):
                if isinstance(call_id, str) and len(call_id) > 4:
                    gap = gap.replace(call_id, "0" * len(call_id))
    kinds = [(message["role"], "tool_calls" in message) for message in beside]
    return gap.translate(DIGITS_ALIKE), index < 0, *kinds


def _blocks(
    marked: MarkedConversation, rendered: MarkedText, learned: set[int], turns: list[Turn]
) -> list[Turn]:
    """The template's generation blocks, but for those of turns that are context only."""
    speakers = [message["role"] == "assistant" for message in marked.messages]
    blocks: list[tuple[int, int, int]] = []  # each with its message
    start, latest, inside = 0, -1, None
    for number, place in zip(rendered.numbers, rendered.places, strict=True):
        if number == BLOCK_START:
            start, inside = place, None
        elif number == BLOCK_END:
            # A block of the template's text alone goes with the turn before it, or the one after.
            beside = latest if latest >= 0 and speakers[latest] else latest + 1
            blocks.append((start, place, beside if inside is None else inside))
        elif number < len(marked.owners) and (owner := marked.owners[number]) is not None:
            latest = inside = owner
    stops = [turn.stop for turn in turns]
    found = []
    for start, stop, index in blocks:
        if index in learned or (index < len(speakers) and not speakers[index]):
            ended = turns[bisect_right(stops, start) : bisect_right(stops, stop)]
            if ended:  # what follows the end marker in the block is learned as well
                found.append(Turn(start, ended[-1].stop, ended[-1].end_marker))
                start = ended[-1].stop
            if start < stop:
                found.append(Turn(start, stop, ""))
    return found
