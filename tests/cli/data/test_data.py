"""Which tokens a step gets, and data that cannot be used."""

import json
import random
import struct
from pathlib import Path

import numpy as np
import pytest
from harness import REFERENCES, write_megatron

TOKENS = random.Random(0).choices(range(1, 256), k=8 * 37 + 1)


def llmc_shard(tokens, magic=20240520, version=1, dtype=np.uint16):
    header = struct.pack("<3i", magic, version, len(tokens)).ljust(1024, b"\0")
    return header + np.asarray(tokens, dtype).tobytes()


def sample_losses(run, *flags, steps=37):
    """With a rate of zero and one sample a step, a loss identifies its sample."""
    fixed = ["--model", "tiny", "--seq-length", 8, "--micro-batches", 1, "--lr", 0]
    return run("train", *fixed, "--train-iters", steps, *flags).ok().column("loss")


def test_formats_and_spellings_give_the_same_samples(run, tmp_path):
    (tmp_path / "text").write_bytes(bytes(TOKENS))
    (tmp_path / "first").write_bytes(bytes(TOKENS[:81]))
    (tmp_path / "rest").write_bytes(bytes(TOKENS[80:]))
    write_megatron(tmp_path / "u16", TOKENS)
    write_megatron(tmp_path / "i32", TOKENS, np.int32)
    expected = sample_losses(run, "--data-path", "text")
    for path in ("u16", "u16.bin", "i32.idx", "first, rest", "u1?.*", "i3?"):
        assert sample_losses(run, "--data-path", path) == expected


def test_llmc_and_nanogpt_files_give_the_same_samples_as_text(run, tmp_path):
    (tmp_path / "text").write_bytes(bytes(TOKENS))
    (tmp_path / "shard_1.bin").write_bytes(llmc_shard(TOKENS[80:], 20240801, 7, np.uint32))
    (tmp_path / "shard_0.bin").write_bytes(llmc_shard(TOKENS[:81]))
    np.asarray(TOKENS, np.uint16).tofile(tmp_path / "train.bin")
    expected = sample_losses(run, "--data-path", "text")
    assert sample_losses(run, "--data-path", "shard_*.bin") == expected
    assert sample_losses(run, "--data-path", "train.bin", "--data-format", "nanoGPT") == expected


def test_a_blend_follows_its_weights_and_a_split_holds_out_each_end(run, tmp_path):
    write_megatron(tmp_path / "a", TOKENS[:161])
    write_megatron(tmp_path / "b", TOKENS[200:281])
    a, b = (sample_losses(run, "--data-path", name, "--shuffle=false") for name in "ab")
    blend = sample_losses(run, "--data-path", "0.7,a,0.3,b", "--split", "7,0,3", steps=20)
    assert sorted(loss for loss in blend if loss in a) == sorted(a[:14])
    assert len(set(blend) & set(b[:7])) == 6


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--data-path", "0.7,data,0.3"], "'0.3' does not fit"),
        (["--data-path", "data,0.3,data"], "'data' does not fit"),
        (["--data-path", "1,data,-1,data"], "'-1' does not fit"),
        (["--data-path", "shard*"], "shard*: no file or Megatron prefix matches"),
        (["--data-path", "."], "is a folder"),
        (["--data-path", "data", "--split", "90%,10%"], "as in 949,50,1"),
        (
            ["--data-path", "data", "--split", "1,999"],
            "--split leaves nothing of data for training",
        ),
        (["--data-path", "data", "--split", "9,1", "--valid-data-path", "data"], "leave one out"),
        (["--data-path", "data", "--data-format", "llmc"], "not an llm.c shard"),
        (["--data-path", "data", "--data-format", "nanogpt"], "has a Megatron index"),
        (["--data-path", "text.jsonl"], "launch/tokenize"),
        (["--data-path", "text", "--reset-attention-mask"], "no Megatron index"),
    ],
)
def test_mistakes_in_the_data_flags(run, tmp_path, flags, message):
    write_megatron(tmp_path / "data", TOKENS)
    for name in ("text", "text.jsonl"):
        (tmp_path / name).write_bytes(bytes(TOKENS))
    run("train", "--model", "tiny", "--seq-length", 8, *flags).refused(message)


@pytest.mark.parametrize(
    ("content", "format_name", "message"),
    [
        (llmc_shard(TOKENS)[:-2], "auto", "counts 297 tokens of 2 bytes, but 592 bytes follow"),
        (llmc_shard(TOKENS)[:100], "auto", "cut short"),
        (llmc_shard(TOKENS, version=2), "auto", "version 2"),
        (llmc_shard([*TOKENS, 50256]), "auto", "token id 50256 at position 297"),
        (llmc_shard(TOKENS), "nanogpt", "has an llm.c header"),
        (bytes(100), "auto", "--data-format nanogpt"),
        (bytes(101), "nanogpt", "an odd number"),
    ],
    ids=["tokens", "header", "version", "id", "not-nanogpt", "no-magic", "odd"],
)
def test_unusable_shards(run, tmp_path, content, format_name, message):
    (tmp_path / "a.bin").write_bytes(content)
    flags = ["--data-path", "a.bin", "--data-format", format_name, "--seq-length", 8]
    run("train", "--model", "tiny", *flags).refused("a.bin", message)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 2}, "format version is 2"),
        ({"tokens": 5}, "from another data set"),
        ({"documents": "1"}, '"documents" is missing or damaged'),
        ({"chat": True}, "data.mask: No such file"),
    ],
)
def test_a_record_that_does_not_fit_its_tokens(run, tmp_path, change, message):
    write_megatron(tmp_path / "data", TOKENS)
    record = {"format_version": 1, "model": "m", "vocabulary_size": 256, "vocabulary_hash": "0"}
    record |= {"tokens": len(TOKENS), "documents": 1, "chat": False}
    (tmp_path / "data.meta.json").write_text(json.dumps(record | change))
    run("train", "--model", "tiny", "--data-path", "data", "--seq-length", 8).refused(message)


def test_each_epoch_takes_every_sample_once_in_a_new_order(run, tmp_path):
    data = ["--data-path", write_megatron(tmp_path / "data", TOKENS)]
    plain = sample_losses(run, *data, "--shuffle=false", steps=74)
    shuffled = sample_losses(run, *data, steps=74)
    assert plain[:37] == plain[37:]
    assert len(set(plain)) == 37
    assert sorted(shuffled[:37]) == sorted(shuffled[37:]) == sorted(plain[:37])
    assert plain[:37] != shuffled[:37] != shuffled[37:]


def test_text_is_refused_for_pretrained_weights_with_the_command(run, tmp_path):
    (tmp_path / "my text").write_text("0123456789" * 9)
    model = REFERENCES / "untied"
    result = run("train", "--model", model, "--data-path", "my text", "--seq-length", 8)
    result.refused("launch/tokenize --model", "--output tokens 'my text'")


def test_an_id_past_the_vocabulary_is_reported_with_its_place(run, tmp_path):
    write_megatron(tmp_path / "data", [*TOKENS[:200], 256, *TOKENS])
    result = run("train", "--model", "tiny", "--data-path", "data", "--seq-length", 8, ranks=2)
    result.refused("data.bin has token id 256 at position 200")


@pytest.mark.parametrize(
    ("suffix", "damage", "message"),
    [
        (".bin", lambda data: data[:-2], "cut short"),
        (".idx", lambda data: data[:-1], "do not match its header"),
        (".idx", lambda _: b"", "not a Megatron index"),
        (".idx", lambda data: data[:17] + b"\7" + data[18:], "type code 7"),
        (".idx", lambda data: data[:18] + b"\xff" * 8 + data[26:], "do not match its header"),
    ],
)
def test_damaged_megatron_files(run, tmp_path, suffix, damage, message):
    path = Path(f"{write_megatron(tmp_path / 'data', TOKENS)}{suffix}")
    path.write_bytes(damage(path.read_bytes()))
    run("train", "--model", "tiny", "--data-path", "data", "--seq-length", 8).refused(message)


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "has 0 tokens"), (b"12345678", "needs 9"), ("text text".encode("utf-16"), "not UTF-8")],
)
def test_unusable_text(run, tmp_path, content, message):
    (tmp_path / "text").write_bytes(content)
    run("train", "--model", "tiny", "--data-path", "text", "--seq-length", 8).refused(message)
