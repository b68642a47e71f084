"""A conversation from one JSON Lines record, checked."""

import json
from dataclasses import dataclass
from typing import Any

from . import InputError

ROLES = ("system", "developer", "user", "assistant", "tool", "ipython", "function")

Message = dict[str, Any]


@dataclass(frozen=True)
class Conversation:
    place: str  # file and line
    messages: list[Message]
    tools: object


def parse_conversation(messages: list[object], tools: object, place: str) -> Conversation:
    checked = [parse_message(m, f"{place}: message {n}") for n, m in enumerate(messages, 1)]
    return Conversation(place, checked, tools)


def parse_message(message: object, place: str) -> Message:
    if not isinstance(message, dict) or "role" not in message:
        raise InputError(
            f'{place} must look like {{"role": "user", "content": "..."}}, not {excerpt(message)}'
        )
    role = str(message["role"]).strip().lower()
    if role not in ROLES:
        raise InputError(
            f"{place} has the role {excerpt(message['role'])}; use one of {', '.join(ROLES)}"
        )
    content = message.get("content")
    if content is None and message.get("tool_calls"):
        content = ""
    if isinstance(content, list) and all(map(is_text_part, content)):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise InputError(f"{place}: 'content' must be text, not {excerpt(content)}")
    # Tables pad every message with the keys of all the others, as nulls.
    given = {key: value for key, value in message.items() if value is not None}
    return given | {"role": role, "content": content}


def is_text_part(part: object) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def excerpt(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)[:40]
