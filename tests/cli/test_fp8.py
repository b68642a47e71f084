"""FP8 when the data changes: a step whose values leave their scales' range is redone."""

import numpy as np
import pytest
from harness import write_megatron
from keeping import history

EASY_STEPS = 100
MODEL = ("--model", "tiny", "--seq-length", 16, "--micro-batches", 1, "--shuffle=false")
RATE = ("--lr", 1e-3, "--lr-decay-style", "constant", "--deterministic")
HARD = np.random.default_rng(0).integers(0, 256, 16 * 4 + 1)


def easy_then_hard(folder):
    tokens = [*np.arange(16 * EASY_STEPS) % 8, *HARD]
    return "--data-path", write_megatron(folder / "tokens", tokens)


@pytest.mark.slow
def test_the_first_hard_step_has_the_gradient_of_bf16(run, tmp_path):
    flags = [*MODEL, *RATE, *easy_then_hard(tmp_path), "--train-iters", EASY_STEPS + 1]
    run(
        "train", *flags, "--precision", "fp8", "--save", "saved", "--exit-interval", EASY_STEPS
    ).ok()
    flags += ["--load", "saved"]
    (exact,) = run("train", *flags, "--precision", "bf16").ok().metrics()
    alone = run("train", *flags, "--precision", "fp8").ok()
    (line,) = alone.metrics()
    assert line["grad_norm"] == pytest.approx(exact["grad_norm"], rel=0.2)  # unredone, a quarter
    assert line["redone"] > 0
    assert "redone" not in exact
    split = run("train", *flags, "--precision", "fp8", "--schedule", "zb-h1", ranks=3).ok()
    assert history(split.folder) == history(alone.folder)


@pytest.mark.slow_if_emulated
def test_scales_are_found_by_redoing_step_1_and_then_hold(run, device):
    flags = [*MODEL, "--mock-data", "--train-iters", 3, "--precision", "fp8"]
    lines = run("train", *flags, ranks=2, device=device).ok().metrics()
    assert ["redone" in line for line in lines] == [True, False, False]


@pytest.mark.slow
def test_validation_on_other_data_is_in_range_and_changes_no_step(run, tmp_path):
    flags = [*MODEL, *RATE, *easy_then_hard(tmp_path), "--train-iters", 30, "--precision", "fp8"]
    valid = ["--valid-data-path", write_megatron(tmp_path / "valid", HARD)]
    watched = run("train", *flags, *valid, "--eval-interval", 4, "--save", "saved").ok()
    assert watched.curve() == run("train", *flags).ok().curve()
    frozen = ["--load", "saved", "--lr", 0, "--train-iters", 31, "--precision", "bf16"]
    (exact,) = run("train", *flags, *valid, *frozen).ok().column("val_loss")
    assert watched.metrics()[-1]["val_loss"] == pytest.approx(exact, rel=0.01)
