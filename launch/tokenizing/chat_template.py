"""Renders conversations as transformers does, and finds the assistant's turns in the text."""

import json
from dataclasses import replace
from datetime import datetime
from functools import partial
from os.path import commonprefix
from pathlib import Path
from typing import NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from . import InputError
from .conversation import Conversation, Message
from .model_files import read_settings, read_special_tokens

STAND_IN = "\ue000turn\ue001"  # private-use characters, which no template acts on


class GenerationTag(Extension):
    """Lets templates have {% generation %} blocks, which add nothing to the text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def read_template(folder: Path, chosen: Path | None) -> str:
    path = chosen or folder / "chat_template.jinja"
    if chosen or path.exists():
        try:
            return path.read_text(encoding="utf-8-sig")
        except UnicodeError:
            raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    source = read_settings(folder / "tokenizer_config.json").get("chat_template")
    if isinstance(source, list):
        source = {named["name"]: named["template"] for named in source}.get("default")
    if not isinstance(source, str):
        raise InputError(
            f"{folder} has no chat template; use the model's instruction-tuned sibling as --model, "
            "or give a Jinja file with --chat-template"
        )
    return source


def shared_length(text: str, other: str) -> int:
    """Of the start that both have."""
    return len(other if text.startswith(other) else commonprefix([text, other]))  # noqa: RUF071


class ChatTemplate:
    def __init__(self, folder: Path, chosen: Path | None) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, loopcontrols]
        )
        environment.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
        environment.globals |= read_special_tokens(folder)
        environment.globals["raise_exception"] = raise_exception
        environment.globals["strftime_now"] = datetime.now().strftime
        source = read_template(folder, chosen)
        try:
            self.template = environment.from_string(source)
        except TemplateError as error:
            raise InputError(
                f"the chat template of {chosen or folder} is broken: {error}"
            ) from None

    def render(self, conversation: Conversation) -> tuple[str, list[range]]:
        """The text, and the characters of each turn to learn, without its end token."""
        messages = conversation.messages
        learned = [
            index
            for index, message in enumerate(messages)
            if message["role"] == "assistant" and message.get("weight") != 0
        ]
        if not learned:
            return "", []
        text = self._render(conversation, messages)
        for index, message in enumerate(messages):
            if message.get("tool_calls") and self._drops_tool_calls(conversation, index, text):
                raise InputError(
                    f"{conversation.place}: the chat template would drop the tool_calls of message "
                    f"{index + 1}; write them into 'content', or give another with --chat-template"
                )
        turns = (self._find_turn(conversation, index, text) for index in learned)
        return text, [turn for turn in turns if turn is not None]

    def _drops_tool_calls(self, conversation: Conversation, index: int, text: str) -> bool:
        """Naming tool_calls proves nothing: a template may show them in some turns only."""
        messages = list(conversation.messages)
        messages[index] = {k: v for k, v in messages[index].items() if k != "tool_calls"}
        try:
            return self._render(conversation, messages) == text
        except InputError:  # it missed them
            return False

    def _find_turn(self, conversation: Conversation, index: int, text: str) -> range | None:
        """Finds what changes when the turn is replaced. Rendering ever longer beginnings would not
        do: many templates write a turn differently once it is no longer the last."""
        earlier, later = conversation.messages[:index], conversation.messages[index + 1 :]
        replaced = [*earlier, {"role": "assistant", "content": STAND_IN}, *later]
        place = f"{conversation.place}, with plain text for message {index + 1} to find its tokens"
        probe = self._render(replace(conversation, place=place), replaced)
        before, found, after = probe.partition(STAND_IN)
        if not found:
            return None
        start = shared_length(text, before)
        if earlier:  # the model also writes what lies between its prompt and the content
            prompt = self._render(conversation, earlier, prompt=True)
            if text.startswith(prompt) and prompt != self._render(conversation, earlier):
                start = len(prompt)
        return range(start, len(text) - shared_length(text[::-1], after[::-1]))

    def _render(self, chat: Conversation, messages: list[Message], prompt: bool = False) -> str:
        try:
            return self.template.render(
                messages=messages, tools=chat.tools, documents=None, add_generation_prompt=prompt
            )
        except Exception as error:  # a template can raise anything
            raise InputError(f"{chat.place}: the chat template refuses it: {error}") from None
