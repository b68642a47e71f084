"""Tells a record's kind by its keys, and checks it."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from itertools import compress

from .conversation import MEDIA_KEYS, Conversation, take_objects, take_tools
from .errors import RecordError, excerpt
from .fields import Fields, is_empty, normal_key
from .json_files import parse_field

MAIN_KEYS = ("messages", "conversations", "instruction", "prompt", "input_ids", "text")
SHAPES = "messages; conversations; instruction and output; prompt and completion; input_ids; text"
MASK_KEYS = ("loss_mask", "completion_mask", "assistant_masks")
# What changes the meaning of a record, so that leaving it unread would train on something else.
CONTEXT_KEYS = ("system", "system_prompt", "tools", "functions", "history", "completion")
MEANINGFUL_KEYS = (*CONTEXT_KEYS, *MEDIA_KEYS, *MASK_KEYS, "chosen", "rejected", "labels")
LISTS_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")
IGNORED_LABEL = -100


@dataclass
class Completion:
    prompt: str
    completion: str


@dataclass
class Ids:
    ids: list[int]
    mask: bytes | None


Document = str | Ids | Completion | Conversation


@dataclass
class Record:
    document: Document | None  # None if its weight is 0
    unread_keys: list[str]


def parse_record(given: object, key: str | None, ignored: Collection[str]) -> Record:
    if not isinstance(given, dict):
        raise RecordError(
            f'a record must be a JSON object, like {{"text": "..."}}, not {excerpt(given)}'
        )
    fields = Fields(given, ignored)
    document = _chosen(fields, key, ignored) if key else _recognised(fields, ignored)
    if isinstance(document, str):  # corpora have all sorts of columns beside their text
        if key:
            return Record(document, [])
        fields.refuse(CONTEXT_KEYS, "beside 'text'")
    else:
        fields.refuse(MEANINGFUL_KEYS, "in a record of this kind")
        if str(given.get("label")).lower() == "false":
            raise RecordError(
                "'label' is false, which marks an answer to avoid; remove such records"
            )
    wanted = "weight" not in fields or fields.take_switch("weight") is not False
    unread = [key for key, value in fields.rest().items() if not is_empty(value)]
    return Record(document if wanted else None, unread)


def _chosen(fields: Fields, key: str, ignored: Collection[str]) -> Document:
    name = key if key in fields else normal_key(key)
    if normal_key(key) not in map(normal_key, fields.given):
        raise RecordError(f"no key {key!r} among {list(fields.given)}; name one with --json-key")
    value = fields.take(name)
    if name == "input_ids" or (isinstance(value, list) and value and isinstance(value[0], int)):
        return _ids(value, key, fields)
    if isinstance(value, list) or name in MAIN_KEYS[:2] or _lists_messages(value):
        for other in ("chosen", "rejected"):  # the choice between them has been made
            fields.take(other)
        conversation = _open_conversation(fields)
        conversation.extend(value, key, ignored)
        return _without_repeated_system(conversation)
    if not isinstance(value, str):
        raise RecordError(f"{key!r} must be a string, not {excerpt(value)}")
    return value


def _recognised(fields: Fields, ignored: Collection[str]) -> Document:
    # An empty cell counts only if no other kind fits, since a table may hold several kinds.
    for has in (fields.filled, fields.__contains__):
        for key in MAIN_KEYS[:2]:
            if has(key):
                fields.refuse(("chosen", "rejected"), f"beside {key!r}")
                return _chosen(fields, key, ignored)
        if has("instruction") and "output" in fields:
            return _alpaca(fields)
        if has("prompt") and "completion" in fields:
            return _prompted(fields, ignored)
        # Ids that were kept beside their text may be another tokenizer's.
        if has("input_ids") and (not has("text") or any(map(has, ("labels", *MASK_KEYS)))):
            return _ids(fields.take("input_ids"), "input_ids", fields)
        if has("text"):
            return fields.take_text("text")
    for key, value in fields.given.items():
        if value is None and normal_key(key) in (*MAIN_KEYS, "output", "completion"):
            raise RecordError(f"{key!r} is null")
    raise RecordError(
        f"its keys {list(fields.given)} are none of those that hold data ({SHAPES}); rename them, "
        "or name the key of its text or messages with --json-key"
    )


def _lists_messages(value: object) -> bool:
    return isinstance(value, list) or (isinstance(value, str) and bool(LISTS_MESSAGES.match(value)))


def _open_conversation(fields: Fields) -> Conversation:
    conversation = Conversation()
    for key in ("system", "system_prompt"):
        if fields.filled(key):
            conversation.add("system", fields.take_text(key))
    conversation.first_given = len(conversation.messages)
    variables = conversation.variables
    for settings in take_objects(fields, "chat_template_kwargs"):
        variables |= settings
    if (thinks := fields.take_switch("enable_thinking")) is not None:
        variables["enable_thinking"] = thinks
    if fields.filled("reasoning_effort"):
        variables["reasoning_effort"] = fields.take("reasoning_effort")
    if (tools := take_tools(fields)) is not None:
        variables["tools"] = tools
    if fields.filled("documents"):
        variables["documents"] = take_objects(fields, "documents")
    return conversation


def _without_repeated_system(conversation: Conversation) -> Conversation:
    """Some data sets have it both as a column and as the first message."""
    messages = conversation.messages
    if conversation.first_given == 1 and messages[:1] == messages[1:2]:
        del messages[0]
        conversation.first_given = 0
        conversation.learned = {index - 1 for index in conversation.learned}
    return conversation


def _alpaca(fields: Fields) -> Conversation:
    conversation = _open_conversation(fields)
    history = parse_field(fields.take("history") or [], "history")
    for pair in history if isinstance(history, list) else [history]:
        if not isinstance(pair, list) or list(map(type, pair)) != [str, str]:
            raise RecordError(f"'history' must list [question, answer], and has {excerpt(pair)}")
        conversation.add("user", pair[0])
        conversation.add("assistant", pair[1])
    question = fields.take_text("instruction")
    if fields.filled("input"):
        question += "\n" + fields.take_text("input")
    fields.refuse(("context",), "unless it is named 'input'")
    conversation.add("user", question)
    conversation.add("assistant", fields.take_text("output"))
    return conversation


def _prompted(fields: Fields, ignored: Collection[str]) -> Completion | Conversation:
    if not any(_lists_messages(fields.given[fields.left[key]]) for key in ("prompt", "completion")):
        return Completion(fields.take_text("prompt"), fields.take_text("completion"))
    conversation = _open_conversation(fields)
    for key, role in (("prompt", "user"), ("completion", "assistant")):
        conversation.learned.clear()
        value = fields.take(key)
        messages = value if _lists_messages(value) else [{"role": role, "content": value}]
        conversation.extend(messages, key, ignored)
    return _without_repeated_system(conversation)


def _integers(value: object, key: str, length: int | None = None) -> list[int]:
    value = parse_field(value or [], key)
    if not isinstance(value, list) or not set(map(type, value)) <= {int}:
        raise RecordError(f"{key!r} must be a list of whole numbers, not {excerpt(value)}")
    if length not in (None, len(value)):
        raise RecordError(f"{key!r} has {len(value)} entries for {length} tokens")
    return value


def _take_mask(fields: Fields, key: str, length: int) -> list[int]:
    mask = _integers(fields.take(key), key, length)
    if not set(mask) <= {0, 1}:
        raise RecordError(f"{key!r} must hold only 0 and 1; or pass --ignore-key {key}")
    return mask


def _ids(value: object, key: str, fields: Fields) -> Ids:
    ids = _integers(value, key)
    masks = [_take_mask(fields, name, len(ids)) for name in MASK_KEYS if fields.filled(name)]
    if fields.filled("labels"):
        labels = _integers(fields.take("labels"), "labels", len(ids))
        if any(label not in (IGNORED_LABEL, i) for label, i in zip(labels, ids, strict=True)):
            raise RecordError(
                f"each of 'labels' must equal its token in {key!r}, unshifted, or {IGNORED_LABEL}; "
                "or pass --ignore-key labels"
            )
        masks.append([label != IGNORED_LABEL for label in labels])
    mask = bytes(map(all, zip(*masks, strict=True))) if masks else None
    if fields.filled("attention_mask"):  # 0 is padding
        kept = _take_mask(fields, "attention_mask", len(ids))
        ids, mask = list(compress(ids, kept)), mask and bytes(compress(mask, kept))
    return Ids(ids, mask)
