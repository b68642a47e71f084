"""The tokenizer and its settings, from a Hugging Face folder."""

import json
from pathlib import Path
from typing import Any

import huggingface_hub
import xxhash
from tokenizers import Tokenizer

from . import InputError

TOKENIZER_FILES = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "config.json",
]


def find_model_folder(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model)
    if Path(model).exists():
        raise InputError(f"--model {model} is a file; give the folder that holds tokenizer.json")
    try:
        return Path(huggingface_hub.snapshot_download(model, allow_patterns=TOKENIZER_FILES))
    except Exception as error:  # the hub's errors have no common base
        cause = " ".join(str(error).split())
        raise InputError(f"--model {model} is not a folder, and the hub says: {cause}") from None


def read_settings(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    try:
        return {**json.loads(path.read_text(encoding="utf-8-sig"))}
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is not a JSON object: {error}") from None


def load_tokenizer(folder: Path) -> Tokenizer:
    path = folder / "tokenizer.json"
    if not path.exists():
        raise InputError(f"{folder} has no tokenizer.json")
    try:
        tokenizer = Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
    except Exception as error:  # tokenizers raises nothing narrower
        raise InputError(f"{path} is not a tokenizer: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def read_special_tokens(folder: Path) -> dict[str, str]:
    """By names such as eos_token."""
    tokens = {}
    for name in ("special_tokens_map.json", "tokenizer_config.json"):
        for key, value in read_settings(folder / name).items():
            token = value.get("content") if isinstance(value, dict) else value
            if key.endswith("_token") and isinstance(token, str):
                tokens[key] = token
    return tokens


def find_end_token(tokenizer: Tokenizer, folder: Path, chosen: str | None) -> int:
    token: object = chosen or read_special_tokens(folder).get("eos_token")
    if isinstance(token, str):
        token_id: object = tokenizer.token_to_id(token)
    else:
        token = read_settings(folder / "config.json").get("eos_token_id")
        token_id = token[0] if isinstance(token, list) and token else token
    if isinstance(token_id, int) and token_id >= 0 and tokenizer.id_to_token(token_id):
        return token_id
    cause = "names no end token" if token is None else f"has no token {token!r}"
    raise InputError(f"the tokenizer in {folder} {cause}; choose one with --end-token")


def identify_vocabulary(folder: Path) -> tuple[int, str]:
    """Its size, and the hash that `Vocabulary` in runtime/data checks a model against."""
    saved = read_settings(folder / "tokenizer.json")
    listed = saved["model"]["vocab"]
    if isinstance(listed, list):  # Unigram: a token and its score, in the order of ids
        tokens = {token_id: token for token_id, (token, _) in enumerate(listed)}
    else:
        tokens = {token_id: token for token, token_id in sorted(listed.items())}
    tokens |= {added["id"]: added["content"] for added in saved.get("added_tokens", [])}
    lines = "".join(f"{token_id} {token}\n" for token_id, token in sorted(tokens.items()))
    return max(tokens) + 1, xxhash.xxh64_hexdigest(lines.encode())
