"""Has transformers render a conversation, in a form of it that the template loses nothing of."""

import json
import re
from bisect import bisect_right
from collections.abc import Callable, Iterator
from itertools import product
from typing import TYPE_CHECKING, Any, NamedTuple

from jinja2 import TemplateSyntaxError
from rapidfuzz.distance import Levenshtein

from .conversation import Conversation, Message, function_of, with_function
from .errors import InputError, RecordError, one_line
from .json_files import parse_field
from .marks import QUOTES, SIGN, Datum, MarkedConversation, MarkedText, mark_generation_blocks
from .turns import Turn, TurnFinder

if TYPE_CHECKING:
    from transformers import TokenizersBackend

Change = Callable[[Message], Message]
ANOTHER_TEMPLATE = "give a template that keeps it with --chat-template"
DOUBLED_BRACE = re.compile(rf"\{{{SIGN}\d+{QUOTES}~\{{")


class Rendering(NamedTuple):
    text: str
    turns: list[Turn]
    stripped_reasoning: int  # in turns
    source: str  # of the template


class LossError(RecordError):
    """The template would drop some of the record."""


class ChatTemplate:
    def __init__(self, tokenizer: "TokenizersBackend", origin: str) -> None:
        self.tokenizer, self.origin = tokenizer, origin
        self.prepared: dict[str, tuple[str, TurnFinder]] = {}  # by source

    def forget(self) -> None:
        for _, finder in self.prepared.values():
            finder.forget()

    def render(self, conversation: Conversation) -> Rendering:
        source = self._source_for(conversation)
        errors: list[RecordError] = []
        for changes in product(*_forms_of(conversation.messages)):
            try:
                messages = conversation.messages
                for change in filter(None, changes):
                    messages = list(map(change, messages))
                return self._render_form(conversation, messages, source)
            except RecordError as error:
                errors.append(error)
        # The last forms are the plainest, so what they lose is what the user needs to hear of.
        losses = [error for error in errors if isinstance(error, LossError)]
        raise losses[-1] if losses else errors[-1]

    def _source_for(self, conversation: Conversation) -> str:
        if not self.tokenizer.chat_template:
            raise InputError(
                f"{self.origin} has no chat template; use the model's instruction-tuned sibling as "
                "--model, or give a Jinja file with --chat-template"
            )
        try:
            source: str = self.tokenizer.get_chat_template(
                None, conversation.variables.get("tools")
            )
        except ValueError:
            raise InputError(
                f"{self.origin} has the chat templates {sorted(self.tokenizer.chat_template)} and "
                "no default; give one as a file with --chat-template"
            ) from None
        if source not in self.prepared:
            marked = mark_generation_blocks(source)
            self.prepared[source] = marked, TurnFinder(self.tokenizer.get_added_vocab(), marked)
        return source

    def _render_form(
        self, conversation: Conversation, messages: list[Message], source: str
    ) -> Rendering:
        text = self._apply(source, messages, conversation.variables, prompt=False)
        if SIGN in text:
            raise RecordError(f"it holds {SIGN}, which this script uses as a mark; remove that")
        marked_source, finder = self.prepared[source]
        marked = MarkedConversation(messages, conversation.variables, source)

        def render(part: list[Message], prompt: bool) -> MarkedText:
            return MarkedText(self._apply(marked_source, part, marked.variables, prompt))

        rendering = self._apply(marked_source, marked.messages, marked.variables, prompt=False)
        if _doubles_braces(rendering):
            raise RecordError("the chat template needs a tool call's 'arguments' as an object")
        rendered = MarkedText(rendering)
        stripped = set()
        for datum in marked.missing(rendered):
            if not _is_earlier_reasoning(datum, conversation):
                raise LossError(_describe_loss(datum, conversation))
            stripped.add(datum.message)
        turns = finder.find(marked, rendered, conversation.learned, render)
        if rendered.text != text:
            turns = _moved(turns, rendered.text, text)
        return Rendering(text, turns, len(stripped), source)

    def _apply(
        self, source: str, messages: list[Message], variables: dict[str, Any], prompt: bool
    ) -> str:
        try:
            text: str = self.tokenizer.apply_chat_template(
                messages,
                chat_template=source,
                add_generation_prompt=prompt,
                tokenize=False,
                **variables,
            )
        except TemplateSyntaxError as error:
            raise InputError(
                f"the chat template of {self.origin} is broken at line {error.lineno}: {error}"
            ) from None
        except (MemoryError, RecursionError):
            raise
        except Exception as error:  # a template can raise anything
            raise RecordError(
                f"the chat template refuses it: {one_line(error)}; change the record, or give "
                "another template with --chat-template"
            ) from None
        return text


def _forms_of(messages: list[Message]) -> Iterator[list[Change | None]]:
    """For each thing that data and templates spell in several ways, those to try in turn. The
    record's own comes first, so that the ids are transformers' wherever these are sound."""
    calling = [message for message in messages if "tool_calls" in message]
    arguments = [function_of(c).get("arguments") for m in calling for c in m["tool_calls"]]
    kinds = {isinstance(value, str) for value in arguments if value is not None}
    if kinds:
        as_given: list[Change | None] = [] if kinds == {False} else [_with_string_arguments]
        yield [*as_given, _with_object_arguments, *([] if as_given else [_with_string_arguments])]
    if any(isinstance(message.get("content"), list) for message in messages):
        yield [None, _with_joined_parts]
    if any(not message.get("content") for message in calling):
        yield [None, _with_no_text_as(None), _with_no_text_as("")]


def _with_arguments(message: Message, convert: Callable[[object], object]) -> Message:
    calls = []
    for call in message.get("tool_calls", ()):
        given = function_of(call).get("arguments")
        calls.append(call if given is None else with_function(call, {"arguments": convert(given)}))
    return message | {"tool_calls": calls} if calls else message


def _with_string_arguments(message: Message) -> Message:
    return _with_arguments(
        message,
        lambda given: (
            given or "{}" if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
        ),
    )


def _with_object_arguments(message: Message) -> Message:
    return _with_arguments(message, lambda given: parse_field(given or {}, "arguments"))


def _with_joined_parts(message: Message) -> Message:
    if not isinstance(parts := message.get("content"), list):
        return message
    return message | {"content": "".join(part["text"] for part in parts)}


def _with_no_text_as(nothing: str | None) -> Change:
    return lambda message: (
        message | {"content": nothing}
        if "tool_calls" in message and not message.get("content")
        else message
    )


def _doubles_braces(rendering: str) -> bool:
    """Whether arguments in a string were put inside braces of the template's own."""
    return QUOTES in rendering and bool(DOUBLED_BRACE.search(rendering))


def _is_earlier_reasoning(datum: Datum, conversation: Conversation) -> bool:
    """Templates strip it on purpose: the model will not see it there in use, either."""
    if datum.what != "reasoning" or datum.message is None:
        return False
    messages = conversation.messages
    later = (messages[index]["role"] for index in range(datum.message + 1, len(messages)))
    return datum.message not in conversation.learned or any(
        role in ("user", "assistant") for role in later
    )


def _describe_loss(datum: Datum, conversation: Conversation) -> str:
    if datum.message is None:
        lost, way_out = f"its {datum.what!r}", f"pass --ignore-key {datum.what}"
    else:
        message, name = conversation.messages[datum.message], conversation.name_of(datum.message)
        lost, way_out = f"the {datum.what} of {name}", "write it into 'content'"
        if datum.what == "name":
            way_out = "pass --ignore-key name"
        elif datum.what == "reasoning":
            way_out = "remove the reasoning"
        elif datum.what == "text" and "tool_calls" in message:
            lost, way_out = f"the text beside the tool_calls of {name}", "remove the text"
        elif datum.what == "text":
            way_out = "move the text into a message with a role that the template shows"
    return f"the chat template would drop {lost}; {way_out}, or {ANOTHER_TEMPLATE}"


def _moved(turns: list[Turn], found_in: str, text: str) -> list[Turn]:
    """Marks can change a rendering a little, as when a template asks whether a turn is empty."""
    edits = Levenshtein.opcodes(found_in, text, score_hint=64)
    starts = [edit.src_start for edit in edits]

    def moved(place: int) -> int:
        """Of the character that is there."""
        edit = edits[bisect_right(starts, place) - 1]
        return min(edit.dest_start + place - edit.src_start, edit.dest_end)

    result = []
    for start, stop, end_marker in turns:
        new_stop = moved(stop - 1) + 1
        if text.endswith(end_marker, 0, new_stop) and moved(start) < moved(stop):
            result.append(Turn(moved(start), new_stop, end_marker))
        elif moved(start) < moved(stop):
            result.append(Turn(moved(start), moved(stop), ""))
    return result
