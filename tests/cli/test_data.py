"""Which tokens a step gets, and data that cannot be used."""

import random
from pathlib import Path

import numpy as np
import pytest
from harness import REFERENCES, write_megatron

TOKENS = random.Random(0).choices(range(1, 256), k=8 * 37 + 1)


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
    for path in ("u16", "u16.bin", "i32.idx", "first, rest"):
        assert sample_losses(run, "--data-path", path) == expected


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
