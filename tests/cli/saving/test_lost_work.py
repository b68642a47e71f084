"""Ways in which a run could lose its work, or keep something broken in its place."""

import json
import os
import subprocess

import numpy as np
import pytest
from harness import REFERENCES, command_line, wait_until, write_megatron
from keeping import IN_PLACE, TRAINING, checkpoint, faulty, files_in, history, steps_in

DIVERGING = ("--lr", 1e30, "--lr-warmup-iters", 0, "--clip-grad", 0)


@pytest.mark.parametrize(("interval", "kept"), [(2, [2, 4]), (1, [3, 4, 5])])
def test_skipped_steps_are_not_saved_and_evict_nothing(run, tmp_path, interval, kept):
    flags = [*TRAINING, *IN_PLACE, "--save-interval", interval]
    run("train", *flags, "--exit-interval", 4).ok()
    result = run("train", *flags, *DIVERGING, "--train-iters", 20, "--exit-interval", 6)
    assert result.code == 1
    assert "not finite in 5 steps in a row, up to step 10" in result.err
    assert steps_in(tmp_path / "saved") == kept


@pytest.mark.parametrize("steps", [2, 4])
def test_a_run_that_ends_in_skipped_steps_fails(run, tmp_path, steps):
    flags = [*TRAINING, *DIVERGING, "--train-iters", steps, "--save", "saved", "--export", "hf"]
    result = run("train", *flags)
    assert result.code == 1
    assert f"up to step {steps}" in result.err
    assert steps_in(tmp_path / "saved") == []
    assert not (tmp_path / "hf" / "config.json").exists()


def test_time_alone_makes_a_run_save(run, tmp_path):
    out = run("train", *TRAINING, "--save", "default", ranks=2).ok().out
    assert "every 30 minutes" in out
    assert "send SIGUSR1" in out
    assert steps_in(tmp_path / "default") == [10]
    run("train", *TRAINING, "--save", "saved", "--save-interval-mins", 0, ranks=2).ok()
    assert steps_in(tmp_path / "saved") == [9, 10]
    run("train", *TRAINING, "--save-interval-mins", 5).refused("needs --save")


def test_a_run_that_would_keep_nothing_says_so_before_step_1(run):
    flags = [*TRAINING, "--model", REFERENCES / "tied"]
    run("train", *flags, "--exit-interval", 3, "--export", "hf").refused("add --save")
    assert "not kept" not in run("train", *flags, "--exit-interval", 10, "--export", "hf").ok().err
    assert "not kept" in run("train", *flags).ok().err
    assert "not kept" not in run("train", *TRAINING).ok().err


@pytest.mark.parametrize("name", ["manifest.json", "config.json", "state-00000.safetensors"])
def test_a_checkpoint_that_cannot_be_opened_is_not_called_damaged(run, tmp_path, name):
    flags = [*TRAINING, *IN_PLACE[:4], "--save-interval", 1]
    run("train", *flags, "--exit-interval", 2).ok()
    before = files_in(tmp_path / "saved")
    path = next(checkpoint(tmp_path / "saved", 2).rglob(name)).relative_to(tmp_path)
    run("train", *flags, wrapper=faulty("descriptors", path=path, at=1)).refused("Too many open")
    assert files_in(tmp_path / "saved") == before


@pytest.mark.parametrize(("suffix", "cut"), [(".bin", 10**6), (".bin", 2), (".idx", 10**6)])
def test_data_that_shrinks_is_named_and_the_last_step_saved(tmp_path, suffix, cut):
    tokens = np.random.default_rng(0).integers(1, 67, 20_000)
    prefix = write_megatron(tmp_path / "tokens", tokens, lengths=[20] * 1000)
    flags = [*TRAINING, *IN_PLACE, "--mock-data=false", "--data-path", prefix]
    flags += ["--train-iters", 10**6, "--reset-attention-mask"]
    line = command_line(["train", "--device", "cpu", *flags])
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(line, cwd=tmp_path, **pipes) as job:
        wait_until((tmp_path / "records" / "metrics.jsonl").exists)
        path = prefix.with_suffix(suffix)
        os.truncate(path, max(path.stat().st_size - cut, 0))
        errors = job.communicate(timeout=120)[1]
    assert job.returncode == 1
    assert f"tokens{suffix} was cut short" in errors
    assert steps_in(tmp_path / "saved") == [len(history(tmp_path / "records"))]


@pytest.mark.parametrize("size", [200_000, 2**24 + 16])
def test_a_change_between_the_sampled_parts_of_the_data_is_noticed(run, tmp_path, size):
    """Small data is read whole. For more there is the tokeniser's hash, which changes with it."""
    prefix = write_megatron(tmp_path / "chat", np.ones(size), lengths=[8] * (size // 8))
    record = {"format_version": 1, "model": "m", "vocabulary_size": 67, "vocabulary_hash": "0"}
    record |= {"tokens": size, "documents": size // 8, "chat": True}
    mask = np.ones(size, np.uint8)

    def train(content_hash):
        prefix.with_suffix(".mask").write_bytes(mask.tobytes())
        hashed = {"content_hash": content_hash} if size > 2**24 else {}
        prefix.with_suffix(".meta.json").write_text(json.dumps(record | hashed))
        flags = ["--mock-data=false", "--data-path", prefix, "--exit-interval", 1]
        return run("train", *TRAINING, *IN_PLACE[:4], *flags)

    train("1" * 16).ok()
    mask[2000:2008] = 0
    train("2" * 16).refused("was trained on other data")
