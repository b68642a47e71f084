"""The validation loss."""

import numpy as np
import pytest
from harness import reference_run, write_megatron
from keeping import IN_PLACE, TRAINING, history


def test_it_is_the_loss_that_transformers_gets_on_the_next_batch(run, tmp_path, device):
    expected, flags = reference_run("tied", tmp_path)
    second_batch = [*np.ravel(expected["inputs"][1]), expected["targets"][1][-1][-1]]
    flags += ["--valid-data-path", write_megatron(tmp_path / "valid", second_batch)]
    result = run("train", *flags, "--eval-interval", 1, ranks=3, device=device).ok()
    assert result.column("val_loss")[0] == pytest.approx(expected["loss"][1], abs=1e-5)
    assert result.column("loss") == pytest.approx(expected["loss"], abs=1e-5)


@pytest.mark.parametrize(("limit", "samples"), [([], 10), (["--eval-iters", 2], 8)])
def test_every_sample_counts_once_up_to_the_limit(run, tmp_path, limit, samples):
    valid = write_megatron(tmp_path / "valid", np.random.default_rng(0).integers(0, 67, 10 * 8 + 1))
    flags = [*TRAINING, "--lr", 0, "--mock-data=false", "--data-path", valid, "--shuffle=false"]
    each = run("train", *flags, "--micro-batches", 1).ok().column("loss")
    result = run("train", *flags, "--valid-data-path", valid, "--train-iters", 1, *limit).ok()
    assert result.column("val_loss") == [pytest.approx(np.mean(each[:samples]), abs=1e-6)]


def test_it_comes_at_the_interval_and_the_end_and_changes_no_step(run, tmp_path):
    flags = [*TRAINING, "--split", "9,1"]
    evaluated = history(run("train", *flags, "--eval-interval", 4).ok().folder)
    for _ in range(2):
        run("train", *flags, "--eval-interval", 4, *IN_PLACE, "--exit-interval", 5).ok()
    assert history(tmp_path / "records") == evaluated
    assert [line["step"] for line in evaluated if line.pop("val_loss", None)] == [4, 8, 10]
    assert evaluated == history(run("train", *TRAINING).ok().folder)


def test_it_needs_validation_data(run):
    run("train", *TRAINING, "--eval-interval", 1).refused("--eval-interval needs validation data")
