"""Has transformers load a model's tokenizer, and copies the tokenizer's files for the export."""

import json
import shutil
from fnmatch import fnmatch
from pathlib import Path
from typing import TYPE_CHECKING, Any

import huggingface_hub
import xxhash

from .errors import InputError, one_line

if TYPE_CHECKING:
    from transformers import TokenizersBackend

TEMPLATE_FILES = ("chat_template*", "additional_chat_templates/*")
TOKENIZER_FILES = (
    *TEMPLATE_FILES,
    *("tokenizer*", "tokenization*", "special_tokens_map.json", "added_tokens.json"),
    *("vocab*", "merges*", "tekken*", "*.model", "*.model.v*", "*.tiktoken", "*.spm", "*.bpe"),
)
WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".onnx")
GENERIC_CLASS = ("TokenizersBackend", "PreTrainedTokenizerFast")  # every version knows the second


def read_settings(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    try:
        return {**json.loads(path.read_text(encoding="utf-8"))}
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is not a JSON object: {error}") from None


def _find_folder(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model)
    if Path(model).exists():
        raise InputError(f"--model {model} is a file; give the folder that holds tokenizer.json")
    try:
        patterns = ["config.json", *TOKENIZER_FILES]
        return Path(huggingface_hub.snapshot_download(model, allow_patterns=patterns))
    except Exception as error:  # the hub's errors have no common base
        raise InputError(
            f"--model {model} is not a folder, and the hub says: {one_line(error)}"
        ) from None


def _untyped_tokens(folder: Path) -> dict[str, str]:
    """Special tokens in the spelling of special_tokens_map.json, which transformers refuses in
    tokenizer_config.json."""
    return {
        key: value["content"]
        for key, value in read_settings(folder / "tokenizer_config.json").items()
        if key.endswith("_token") and isinstance(value, dict)
        if "content" in value and "__type" not in value
    }


def _load(name: str, folder: Path) -> "TokenizersBackend":
    from transformers import AutoTokenizer  # it takes a second, which --help should not

    tokens = _untyped_tokens(folder)
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False, **tokens)
    except Exception as error:  # transformers raises anything, and seldom names the file
        for settings in folder.glob("*.json"):
            if settings.name.startswith(("config", "tokenizer", "special_tokens", "added_tokens")):
                read_settings(settings)
        raise InputError(
            f"transformers cannot load the tokenizer of {name}: {one_line(error)}"
        ) from None
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise InputError(
            f"transformers loads the tokenizer of {name} as {type(tokenizer).__name__}, which has "
            "no tokenizer.json; use a copy of the model that has one"
        )
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.no_padding()
    tokenizer.backend_tokenizer.encode_special_tokens = tokenizer.split_special_tokens
    return tokenizer


def _read_template(path: Path) -> str:
    try:
        template = path.read_text(encoding="utf-8-sig")
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    if "messages" not in template:
        raise InputError(f"{path} is not a chat template: it never reads 'messages'")
    if path.suffix.lower() == ".json":
        raise InputError(f"{path} is JSON; save the template in it as a Jinja file of its own")
    return template


def _listed_tokens(folder: Path) -> dict[int, str]:
    """As `Vocabulary` in runtime/data reads them."""
    saved = read_settings(folder / "tokenizer.json")
    listed = saved["model"]["vocab"] if saved else {}
    if isinstance(listed, list):  # Unigram: a token and its score, in the order of ids
        tokens = {token_id: token for token_id, (token, _) in enumerate(listed)}
    else:
        tokens = {token_id: token for token, token_id in sorted(listed.items())}
    return tokens | {added["id"]: added["content"] for added in saved.get("added_tokens", [])}


def _behaviour(tokenizer: "TokenizersBackend") -> tuple[object, ...]:
    backend = tokenizer.backend_tokenizer
    special = {name: str(token) for name, token in tokenizer.special_tokens_map.items()}
    steps = repr([backend.normalizer, backend.pre_tokenizer])
    return steps, backend.encode("a").ids, backend.get_vocab_size(), special


class Model:
    def __init__(self, name: str, template_file: Path | None) -> None:
        self.name, self.folder, self.template_file = name, _find_folder(name), template_file
        # Without its files, transformers would make an empty tokenizer of the model's class.
        if not any(self._files(("tokenizer.json", "vocab*", "*.model", "tekken*"))):
            raise InputError(f"{name} has no tokenizer.json")
        self.tokenizer = _load(name, self.folder)
        if template_file:
            self.tokenizer.chat_template = _read_template(template_file)

    def _files(self, patterns: tuple[str, ...]) -> list[Path]:
        """Relative to the folder."""
        paths = [*self.folder.iterdir(), *self.folder.glob(TEMPLATE_FILES[1])]
        files = (path.relative_to(self.folder) for path in paths if path.is_file())
        named = (file for file in files if any(fnmatch(str(file), p) for p in patterns))
        return [file for file in named if file.suffix not in WEIGHTS]

    def default_template(self) -> str:
        templates = self.tokenizer.chat_template
        if isinstance(templates, dict):
            return str(templates.get("default") or templates["tool_use"])
        return str(templates)

    def end_token(self, chosen: str | None) -> int:
        backend = self.tokenizer.backend_tokenizer
        token: object = chosen or self.tokenizer.eos_token
        if isinstance(token, str):
            token_id: object = backend.token_to_id(token)
        else:
            token = read_settings(self.folder / "config.json").get("eos_token_id")
            token_id = token[0] if isinstance(token, list) and token else token
        if isinstance(token_id, int) and 0 <= token_id < 2**31 and backend.id_to_token(token_id):
            return token_id
        cause = "names no end token" if token is None else f"has no token {token!r}"
        raise InputError(f"the tokenizer of {self.name} {cause}; choose one with --end-token")

    def special_token_ids(self) -> dict[str, int]:
        names = ("bos_token_id", "eos_token_id", "pad_token_id")
        ids = {name: getattr(self.tokenizer, name) for name in names}
        return {name: token_id for name, token_id in ids.items() if token_id is not None}

    def copy_tokenizer(self, target: Path) -> tuple[int, str]:
        """Returns the vocabulary's size and hash. The files stay the model's own where they can,
        since other versions of transformers and other programs are known to read those."""
        replaced = self._files(TEMPLATE_FILES) if self.template_file else []
        for file in self._files((*TOKENIZER_FILES, *self.tokenizer.vocab_files_names.values())):
            if file not in replaced:
                (target / file).parent.mkdir(exist_ok=True)
                shutil.copyfile(self.folder / file, target / file)

        given = read_settings(target / "tokenizer_config.json")
        settings = given | _untyped_tokens(target)
        if not settings.get("tokenizer_class"):  # or the export's config.json would choose one
            name = type(self.tokenizer).__name__
            settings["tokenizer_class"] = name.replace(*GENERIC_CLASS)
        if self.template_file:
            settings.pop("chat_template", None)
            (target / "chat_template.jinja").write_text(self.default_template(), encoding="utf-8")
        if settings != given:
            (target / "tokenizer_config.json").write_text(json.dumps(settings, indent=2) + "\n")

        backend = self.tokenizer.backend_tokenizer
        tokens = _listed_tokens(target)
        if not backend.get_vocab().keys() <= set(tokens.values()):
            backend.save(str(target / "tokenizer.json"))
            tokens = _listed_tokens(target)
        if not self._loads_alike(target):  # transformers corrects some tokenizers by their name
            self.tokenizer.save_pretrained(target)
            tokens = _listed_tokens(target)
            if not self._loads_alike(target):
                raise InputError(
                    f"transformers loads a copy of the tokenizer of {self.name} differently from "
                    "the original, so an export would not match the data; save the tokenizer with "
                    "save_pretrained, and give that folder as --model"
                )
        lines = "".join(f"{token_id} {token}\n" for token_id, token in sorted(tokens.items()))
        return max(tokens) + 1, xxhash.xxh64_hexdigest(lines.encode())

    def _loads_alike(self, copy: Path) -> bool:
        config = self.folder / "config.json"
        if config.exists():
            shutil.copyfile(config, copy / config.name)
        try:
            return _behaviour(_load(str(copy), copy)) == _behaviour(self.tokenizer)
        finally:
            (copy / config.name).unlink(missing_ok=True)
