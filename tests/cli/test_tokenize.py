"""launch/tokenize_text.py, run as a user runs it, on tokenizers built here."""

import json
import random
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import pytest
from harness import REFERENCES
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

SCRIPT = Path(__file__).parents[2] / "launch" / "tokenize_text.py"
TEXTS = ["the cat sat\non the mat.\n", "naïve café, 日本語\u2028 too", "a dog"]
START, END = 0, 1


def save_model(folder, tokenizer):
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>"}))


def make_tokenizer(style="bytes"):
    tokenizer = Tokenizer(models.BPE())
    if style == "bytes":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    else:  # as Llama 2's, which puts a space before every text
        tokenizer.normalizer = normalizers.Prepend(" ")
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
    trainer = trainers.BpeTrainer(special_tokens=["<s>", "</s>"], show_progress=False)
    tokenizer.train_from_iterator(TEXTS, trainer)
    return tokenizer


def json_lines(texts, key="text"):
    return "".join(json.dumps({key: text}, ensure_ascii=False) + "\n" for text in texts)


def read_documents(prefix):
    """Returns Megatron's dtype code and each document's tokens."""
    index, data = (prefix.with_suffix(suffix).read_bytes() for suffix in (".idx", ".bin"))
    magic, version, dtype, count, boundaries = struct.unpack_from("<9sQBQQ", index)
    assert (magic, version, boundaries) == (b"MMIDIDX\0\0", 1, count + 1)
    numbers = struct.unpack(f"<{count}i{count}q{boundaries}q", index[34:])
    lengths, starts = numbers[:count], numbers[count : 2 * count]
    assert numbers[2 * count :] == tuple(range(count + 1))
    code = {8: "H", 4: "i"}[dtype]
    assert len(data) == sum(lengths) * struct.calcsize(code)
    spans = zip(lengths, starts, strict=True)
    return dtype, [list(struct.unpack_from(f"<{n}{code}", data, start)) for n, start in spans]


class Workspace:
    def __init__(self, folder):
        self.folder, self.model = folder, folder / "model"
        self.prefix = folder / "out" / "corpus"
        self.use(make_tokenizer())

    def use(self, tokenizer):
        self.tokenizer = tokenizer
        save_model(self.model, tokenizer)

    def run(self, files, *flags):
        for name, content in files.items():
            data = content.encode() if isinstance(content, str) else content
            (self.folder / name).write_bytes(data)
        command = [sys.executable, SCRIPT, "--model", self.model, "--output", self.prefix]
        return subprocess.run(
            [*command, *flags, *files], cwd=self.folder, capture_output=True, text=True, timeout=60
        )

    def documents(self, files, *flags):
        result = self.run(files, *flags)
        assert result.returncode == 0, result.stderr
        return read_documents(self.prefix)[1]

    def error(self, files, *flags):
        result = self.run(files, *flags)
        assert result.returncode == 1
        assert len(result.stderr.splitlines()) == 1, result.stderr
        return result.stderr

    def expected(self, texts):
        return [[*self.tokenizer.encode(text).ids, END] for text in texts]


@pytest.fixture
def work(tmp_path):
    return Workspace(tmp_path)


def test_a_text_file_is_one_document_and_a_json_line_is_one(work):
    files = {"a.txt": TEXTS[0], "b.jsonl": json_lines(TEXTS[1:], key="body")}
    assert work.documents(files, "--json-key", "body") == work.expected(TEXTS)


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.TXT", "\ufeff" + TEXTS[0].replace("\n", "\r\n"), TEXTS[:1]),
        ("a.JSONL", "\ufeff" + json_lines(TEXTS).replace("\n", "\r\n"), TEXTS),
        ("a.ndjson", "\n" + json_lines(TEXTS).replace("\n", "\n \n").rstrip(), TEXTS),
        ("a.jsonl", json_lines(["", *TEXTS, " \n"]), TEXTS),
    ],
    ids=["windows-text", "windows-json", "empty-rows", "blank-documents"],
)
def test_files_as_people_save_them_give_the_clean_tokens(work, name, content, texts):
    assert work.documents({name: content}) == work.expected(texts)


def test_format_flag_overrides_the_extension(work):
    assert work.documents({"a.txt": json_lines(TEXTS)}, "--format=jsonl") == work.expected(TEXTS)


@pytest.mark.parametrize("style", ["bytes", "sentencepiece"])
def test_a_long_document_gets_the_tokens_of_the_whole(work, style):
    work.use(make_tokenizer(style))
    words = random.Random(0).choices(["the", " cat", " sat.", "\n", "  ", "日本語"], k=100_000)
    texts = ["".join(words), "日本語\n" * 40_000]
    files = {"a.txt": texts[0], "b.jsonl": json_lines(texts[1:])}
    assert work.documents(files) == work.expected(texts)


def test_saved_truncation_and_padding_are_ignored(work):
    limited = make_tokenizer()
    limited.enable_truncation(3)
    limited.enable_padding(length=64)
    save_model(work.model, limited)
    work.tokenizer = Tokenizer.from_str(limited.to_str())
    work.tokenizer.no_truncation()
    work.tokenizer.no_padding()
    assert work.documents({"a.jsonl": json_lines(TEXTS)}) == work.expected(TEXTS)


@pytest.mark.parametrize("template", ["<s> $A", "<s> $A </s>"])
def test_start_and_end_tokens_come_once(work, template):
    plain = work.tokenizer.encode(TEXTS[0]).ids
    special = [("<s>", START), ("</s>", END)]
    work.tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=special)
    work.use(work.tokenizer)
    assert work.documents({"a.txt": TEXTS[0]}) == [[START, *plain, END]]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("tokenizer_config.json", {"eos_token": {"content": "<s>"}}),
        ("config.json", {"eos_token_id": START}),
        ("config.json", {"eos_token_id": [START, END]}),
    ],
)
def test_the_end_token_is_found_in_each_spelling(work, name, settings):
    (work.model / "tokenizer_config.json").unlink()
    (work.model / name).write_text(json.dumps(settings))
    assert work.documents({"a.txt": TEXTS[0]})[0][-1] == START


def test_a_model_without_an_end_token_needs_the_flag(work):
    (work.model / "tokenizer_config.json").unlink()
    assert "--end-token" in work.error({"a.txt": TEXTS[0]})
    assert work.documents({"a.txt": TEXTS[0]}, "--end-token", "</s>") == work.expected(TEXTS[:1])


@pytest.mark.parametrize(("size", "dtype"), [(65499, 8), (65500, 4), (70000, 4)])
def test_token_width_follows_the_vocabulary(work, size, dtype):
    vocabulary = {"<s>": START, "</s>": END} | {f"w{i}": i for i in range(2, size)}
    work.use(Tokenizer(models.WordLevel(vocabulary, unk_token="<s>")))
    work.documents({"a.jsonl": json_lines(["w2", f"w{size - 1}"])})
    assert read_documents(work.prefix) == (dtype, [[2, END], [size - 1, END]])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b\n', "a.jsonl:3: not JSON"),
        ("a.json", '[{"text": "a"}]', "a.json:1: each line must be a JSON object"),
        ("a.jsonl", '{"body": "a"}', "a.jsonl:1: no key 'text' among ['body']"),
        ("a.jsonl", '{"text": null}', "a.jsonl:1: 'text' must be a string, not null"),
        ("a.jsonl", '{"text": "\\ud83d"}', "a.jsonl:1: 'text' holds '\\ud83d'"),
        ("a.txt", b"a cat\n" * 20_000 + b"caf\xe9", "a.txt:20001: byte 0xe9 is not UTF-8"),
        ("a.txt", "a cat".encode("utf-16-le"), "a.txt:1: byte 0x00 is not UTF-8"),
        ("a.txt", "\n", "there is no text in a.txt"),
    ],
    ids=["syntax", "array", "key", "null", "surrogate", "latin-1", "utf-16", "empty"],
)
def test_bad_input_gets_one_message_and_leaves_nothing(work, name, content, message):
    assert message in work.error({name: content})
    assert not list(work.prefix.parent.iterdir())


def test_missing_files_are_named(work):
    assert "absent.txt: No such file" in work.error({}, "absent.txt")
    (work.model / "tokenizer.json").unlink()
    assert "has no tokenizer.json" in work.error({"a.txt": TEXTS[0]})


def test_output_is_replaced_only_on_request_and_only_by_a_whole_one(work):
    first = work.documents({"a.txt": TEXTS[0]})
    assert "--overwrite" in work.error({"a.txt": TEXTS[1]})
    assert "b.jsonl:1" in work.error({"a.txt": TEXTS[1], "b.jsonl": "{"}, "--overwrite")
    assert read_documents(work.prefix)[1] == first
    assert work.documents({"a.txt": TEXTS[1]}, "--overwrite") == work.expected(TEXTS[1:2])


def train_with_tokenizer(run, folder, tokenizer_json):
    """A pretrained model that comes with this tokenizer, on out/corpus."""
    model = folder / "pretrained"
    shutil.copytree(REFERENCES / "untied", model, dirs_exist_ok=True)
    (model / "tokenizer.json").write_text(tokenizer_json)
    flags = ["--data-path", "out/corpus", "--seq-length", 4, "--train-iters", 1]
    return run("train", "--model", model, *flags)


@pytest.mark.parametrize("kind", ["words", "unigram"])
def test_another_tokenizer_is_refused_but_not_a_saved_or_extended_copy(work, run, kind):
    def tokenizer_of(*words):
        tokens = ["<s>", "</s>", *words]
        if kind == "unigram":
            return Tokenizer(models.Unigram([(token, -1.0) for token in tokens], 0))
        return Tokenizer(models.WordLevel({token: i for i, token in enumerate(tokens)}, "<s>"))

    work.use(tokenizer_of("a", "é"))
    work.documents({"a.jsonl": json_lines("aéaéaé")})
    copy = tokenizer_of("a", "é")
    copy.add_special_tokens(["</s>", "<pad>"])
    saved_again = json.dumps(json.loads(copy.to_str()), sort_keys=True)
    train_with_tokenizer(run, work.folder, saved_again).ok()
    other = train_with_tokenizer(run, work.folder, tokenizer_of("é", "a").to_str())
    other.refused("out/corpus.bin was made with the tokenizer of", work.model, "launch/tokenize")


def test_files_from_two_tokenizers_do_not_mix(work, run):
    work.documents({"a.txt": TEXTS[0]})
    work.use(make_tokenizer("sentencepiece"))
    assert work.run({"a.txt": TEXTS[0]}, "--output", "other").returncode == 0
    train = ["train", "--model", "tiny", "--seq-length", 4, "--data-path"]
    run(*train, "out/corpus,other").refused("out/corpus.bin", "other.bin", "tokenise both with one")
