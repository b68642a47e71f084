"""launch/tokenize_text.py on text, with tokenizers built here: its tokens and its output files."""

import io
import json
import os
import random
import resource
import shlex
import shutil
import signal
import struct
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path
from unittest import mock

import pytest
from harness import REFERENCES, ROOT, wait_until
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

SCRIPT = ROOT / "launch" / "tokenize_text.py"
# Its settings for the libraries must not reach the programs that other tests start.
with mock.patch.dict(os.environ), mock.patch.object(sys, "path", [str(SCRIPT.parent), *sys.path]):
    import tokenize_text
    from tokenizing import pieces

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
    elif style == "digits":  # as Llama 3's, whose numbers are cut in threes from their start
        split = pre_tokenizers.Split(Regex(r"\d{1,3}| ?\p{L}+|\s+"), "isolated")
        bytes_only = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, bytes_only])
    else:  # as Llama 2's, which puts a space before every text
        tokenizer.normalizer = normalizers.Prepend(" ")
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
    trainer = trainers.BpeTrainer(special_tokens=["<s>", "</s>"], show_progress=False)
    tokenizer.train_from_iterator([*TEXTS, "123 231 312。"], trainer)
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

    def words(self, files, *flags):
        for name, content in files.items():
            data = content.encode() if isinstance(content, str) else content
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_bytes(data)
        return list(map(str, ["--model", self.model, "--output", self.prefix, *flags, *files]))

    def command(self, files, *flags):
        return [sys.executable, SCRIPT, *self.words(files, *flags)]

    def run(self, files, *flags):
        """In this process, since importing transformers takes longer than most tests."""
        words, out = self.words(files, *flags), io.TextIOWrapper(io.BytesIO(), "utf-8")
        with pytest.MonkeyPatch.context() as patch, redirect_stdout(out):
            patch.chdir(self.folder)
            patch.setenv("TOKENIZERS_PARALLELISM", "false")
            try:
                tokenize_text.run(words)
            except SystemExit as stop:
                return subprocess.CompletedProcess(words, 1, "", stop.code)
        out.seek(0)
        return subprocess.CompletedProcess(words, 0, out.read(), "")

    def record(self):
        return json.loads(self.prefix.with_suffix(".meta.json").read_text())

    def outputs(self):
        return sorted(path.name for path in self.prefix.parent.iterdir())

    def documents(self, files, *flags):
        result = self.run(files, *flags)
        self.said = result.stdout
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


@pytest.mark.parametrize("style", ["bytes", "digits", "sentencepiece"])
def test_a_long_document_gets_the_tokens_of_the_whole(work, style, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_CHARACTERS", 3000)
    work.use(make_tokenizer(style))
    words = ["the", " cat", " sat.", "\n", "  ", "日本語", "</s>", "123" * 3]
    rng = random.Random(0)
    texts = [
        "".join(rng.choices(words, k=40_000)) + ".",
        "".join(rng.choices("日本語。", k=40_000)),
    ]
    texts.append(("a cat " * 400 + "123" * 400) * 10)
    files = {"a.txt": texts[0], "b.jsonl": json_lines(texts[1:])}
    assert work.documents(files) == work.expected(texts)


@pytest.mark.parametrize("unit", ["日本語", "123", " "])
def test_text_with_no_place_to_cut_comes_in_bounded_pieces_and_whole(unit):
    text = unit * (pieces.LONGEST_PIECE // len(unit) * 2)
    cut = list(pieces.Cutter(make_tokenizer("digits")).cut([text]))
    assert max(len(piece.text) for piece in cut) < pieces.LONGEST_PIECE * 1.1
    assert "".join(piece.text[piece.context_characters :] for piece in cut) == text


@pytest.mark.slow
def test_40_mb_of_chinese_paragraphs_fit_a_memory_cap(work):
    paragraph = "".join(random.Random(0).choices("日本語", k=300)) + "。\n\n"
    command = work.command({"a.txt": paragraph * 44_000}, "--workers", 2)

    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))

    subprocess.run(command, cwd=work.folder, preexec_fn=cap, check=True)
    assert work.record()["tokens"] == 44_000 * len(work.tokenizer.encode(paragraph)) + 1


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
    texts = [TEXTS[0], f"<s>{TEXTS[0]}", f"<s>{TEXTS[0]}</s>", f"{TEXTS[0]}</s>\n"]
    assert work.documents({"a.jsonl": json_lines(texts)}) == [[START, *plain, END]] * 4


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


def test_the_record_identifies_the_content_whatever_the_number_of_workers(work):
    files = {"a.jsonl": json_lines(TEXTS * 3000)}
    assert work.documents(files, "--workers", 1) == work.expected(TEXTS) * 3000
    record = work.record()
    assert (record["eos_token_id"], record["end_token_ids"]) == (END, [END])
    assert not {"bos_token_id", "pad_token_id", "chat_template"} & set(record)
    assert work.documents(files, "--workers", 3, "--overwrite") == work.expected(TEXTS) * 3000
    assert work.record() == record
    work.documents({"a.jsonl": json_lines(TEXTS[::-1] * 3000)}, "--overwrite")
    assert work.record()["content_hash"] != record["content_hash"]


def test_the_first_mistake_is_the_one_told_whichever_worker_meets_it(work):
    lines = json_lines(TEXTS * 3000) + "{\n" + json_lines(TEXTS * 3000) + "[\n"
    assert "a.jsonl:9001: not JSON" in work.error({"a.jsonl": lines, "b.txt": b"\xff"})


def test_the_tokenizers_folder_has_its_files_and_no_others(work):
    kept = ["additional_chat_templates/rag.jinja", "spiece.model", "tokenization_x.py"]
    others = ["model.safetensors", "generation_config.json", "README.md", "tokenizer.bin"]
    work.words({f"model/{name}": "{}" for name in [*kept, *others, "config.json"]})
    work.documents({"a.txt": TEXTS[0]})
    copy = work.prefix.with_suffix(".tokenizer")
    files = {str(path.relative_to(copy)) for path in copy.rglob("*") if path.is_file()}
    assert files == {*kept, "tokenizer.json", "tokenizer_config.json"}
    assert (copy / "tokenizer.json").read_bytes() == (work.model / "tokenizer.json").read_bytes()
    (work.model / "spiece.model").unlink()
    work.documents({"a.txt": TEXTS[0]}, "--overwrite")
    assert not (copy / "spiece.model").exists()
    assert work.outputs() == ["corpus.bin", "corpus.idx", "corpus.meta.json", "corpus.tokenizer"]
    assert "is also an input" in work.error({"a.txt": "a"}, "--overwrite", "--model", copy)


def test_tokens_that_only_the_settings_add_are_in_the_copy_and_the_vocabulary(work):
    size = work.tokenizer.get_vocab_size()
    settings = {"eos_token": "</s>", "pad_token": "<pad>"}
    (work.model / "tokenizer_config.json").write_text(json.dumps(settings))
    assert work.documents({"a.txt": "<pad>"}) == [[size, END]]
    assert (work.record()["vocabulary_size"], work.record()["pad_token_id"]) == (size + 1, size)
    copy = Tokenizer.from_file(str(work.prefix.with_suffix(".tokenizer") / "tokenizer.json"))
    assert copy.token_to_id("<pad>") == size


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json", "config.json"])
@pytest.mark.parametrize("content", ["{", "[" * 100_000], ids=["cut", "deep"])
def test_a_broken_file_of_the_model_is_named(work, name, content):
    (work.model / name).write_text(content)
    assert f"model/{name} is not a JSON object" in work.error({"a.txt": TEXTS[0]})


def test_users_text_stays_text_on_the_terminal_and_in_commands(work):
    work.prefix = work.folder / "my data" / "corpus"
    work.use(Tokenizer(models.WordLevel({"<s>": 0, "</s>": 1, "\x1b[2J": 2}, "<s>")))
    work.documents({"a.txt": "\x1b[2J"})
    assert f"--data-path {shlex.quote(str(work.prefix))}" in work.said
    assert work.said.endswith("«\\x1b[2J </s>»\n")
    assert "\x1b" not in work.error({"\x1b.jsonl": "{"}, "--overwrite")


def test_a_stopped_job_leaves_no_files_and_no_workers(work):
    command = work.command({}, "--workers", 2, "--format", "jsonl", "-")
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as job:
        job.stdin.write(json_lines(TEXTS * 15_000).encode())
        children = Path(f"/proc/{job.pid}/task/{job.pid}/children")
        wait_until(lambda: len(children.read_text().split()) == 2)
        job.send_signal(signal.SIGTERM)
        assert job.stderr.read() == b"tokenize: interrupted\n"  # it ends once all have closed it
    assert not work.outputs()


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
