"""Messages in OpenAI's and ShareGPT's spellings, checked and put in the one that templates read."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from .errors import RecordError, excerpt
from .fields import Fields, is_empty
from .json_files import parse_field

ROLES = ("system", "developer", "user", "assistant", "tool", "ipython", "function")
TOOL_ROLES = ("tool", "ipython", "function")
OTHER_NAMES = {
    **dict.fromkeys(("human",), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function_response", "tool_response"), "tool"),
}
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
LEARNING_KEYS = ("weight", "train", "training", "loss")
SHOWN_KEYS = ("tools", "functions", "tool_plan")  # which some templates read from a message
MEDIA_KEYS = ("image", "images", "audio", "audios", "video", "videos")
UNUSABLE_KEYS = (*MEDIA_KEYS, "train_detail", "loss_scale", "loss_mask", "mask", "tool_responses")

Message = dict[str, Any]


@dataclass
class Conversation:
    messages: list[Message] = field(default_factory=list)
    learned: set[int] = field(default_factory=set)  # indices of messages
    variables: dict[str, Any] = field(default_factory=dict)  # for the template, such as tools
    unknown_keys: set[str] = field(default_factory=set)  # of messages; the template may read them
    first_given: int = 0  # messages before this one come from the record's other keys

    def add(self, role: str, content: str) -> None:
        if role == "assistant":
            self.learned.add(len(self.messages))
        self.messages.append({"role": role, "content": content})

    def name_of(self, index: int) -> str:
        """As the user would count."""
        if index < self.first_given:
            return "the record's 'system'"
        return f"message {index + 1 - self.first_given} ({self.messages[index]['role']})"

    def extend(self, messages: object, key: str, ignored: Collection[str]) -> None:
        messages = parse_field(messages, key)
        if not isinstance(messages, list):
            raise RecordError(f"{key!r} must be a list, not {excerpt(messages)}")
        called_function = False
        for given in messages:
            name = f"message {len(self.messages) + 1 - self.first_given}"
            fields = Fields(given if isinstance(given, dict) else {}, ignored)
            if "role" not in fields and "from" not in fields:
                raise RecordError(
                    f'{name} must look like {{"role": "user", "content": "..."}} or '
                    f'{{"from": "human", "value": "..."}}, not {excerpt(given)}'
                )
            called_function |= fields.filled("function_call")
            try:
                self._add_given(fields, called_function)
            except RecordError as error:
                raise RecordError(f"{name}: {error}") from None

    def _add_given(self, fields: Fields, called_function: bool) -> None:
        speaker = fields.take("role" if "role" in fields else "from")
        spelled = str(speaker).strip().lower()
        role = OTHER_NAMES.get(spelled, spelled)
        if role not in ROLES:
            raise RecordError(f"the role {excerpt(speaker)} is unknown; use {', '.join(ROLES)}")
        if role == "function" and called_function:  # its call became one of tool_calls
            role = "tool"
        message: Message = {"role": role}
        content = fields.take("content" if "content" in fields else "value")
        if spelled == "function_call":
            content, calls = None, _wrapped(content, "function_call")
        else:
            calls = take_objects(fields, "tool_calls")
            calls += _wrapped(fields.take("function_call"), "function_call")
        if is_empty(content) and fields.filled("refusal"):
            content = fields.take("refusal")
        if calls:
            message["tool_calls"] = list(map(_checked_call, calls))
        if content is not None or not calls:
            message["content"] = _checked_content(content)
        for key in (*REASONING_KEYS, "name"):
            if key in fields:
                message[key] = fields.take_text(key)

        switches = [fields.take_switch(key) for key in LEARNING_KEYS if key in fields]
        if role == "assistant" and False not in switches:
            self.learned.add(len(self.messages))
        elif role != "assistant" and True in switches:
            raise RecordError(
                f"its weight asks to learn a {role} turn, and only the assistant's are learned; "
                "set it to 0, or remove it"
            )
        if fields.left:
            fields.refuse((*UNUSABLE_KEYS, "value", "refusal"), "in this message")
            rest = fields.rest()
            self.unknown_keys |= {key for key, value in rest.items() if not is_empty(value)}
            self.unknown_keys.discard("tool_call_id")  # the order of results says the same
            message |= rest
        self.messages.append(message)


def take_objects(fields: Fields, key: str) -> list[dict[str, Any]]:
    return _objects(fields.take(key), key)


def _objects(value: object, key: str) -> list[dict[str, Any]]:
    """One or several, each perhaps as JSON in a string."""
    if is_empty(value) or is_empty(value := parse_field(value, key)):
        return []
    objects = []
    for item in value if isinstance(value, list) else [value]:
        if not isinstance(item := parse_field(item, key), dict):
            raise RecordError(f"{key!r} must be a list of objects, and has {excerpt(item)}")
        objects.append(item)
    return objects


def _wrapped(functions: object, key: str) -> list[dict[str, Any]]:
    return [{"type": "function", "function": function} for function in _objects(functions, key)]


def take_tools(fields: Fields) -> list[dict[str, Any]] | None:
    """None and an empty list differ to templates."""
    listed = "tools" in fields and fields.given[fields.left["tools"]] in ([], "[]")
    tools = take_objects(fields, "tools") + _wrapped(fields.take("functions"), "functions")
    return tools if tools or listed else None


def function_of(call: dict[str, Any]) -> dict[str, Any]:
    """Calls and tools come with and without OpenAI's wrapper."""
    function = call.get("function")
    return function if isinstance(function, dict) else call


def with_function(call: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    function = function_of(call)
    return call | (changes if function is call else {"function": function | changes})


def _checked_call(call: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(function_of(call).get("name"), str):
        raise RecordError(f"a tool call needs a 'name', and {excerpt(call)} has none")
    return call


def _checked_content(content: object) -> object:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise RecordError(f"'content' must be text, not {excerpt(content)}")
    parts = []
    for part in content:
        text = part.get("text") if isinstance(part, dict) else part
        is_media = isinstance(part, dict) and "text" not in str(part.get("type") or "text")
        if is_media or not isinstance(text, str):
            raise RecordError(f"'content' must be text, and has the part {excerpt(part)}")
        parts.append({"type": "text", "text": text})
    return parts or ""
