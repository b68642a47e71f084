"""Runs that start from another run's checkpoint, and the rate across a restart."""

import shutil

import numpy as np
import pytest
from harness import REFERENCES, write_megatron
from keeping import IN_PLACE, TRAINING, checkpoint, corpus, files_in, history, steps_in, tensors_in

NO_RATE = TRAINING[:9]  # ten steps
SECOND = ("--load", "first", "--save", "second", "--output-dir", "records")


@pytest.mark.parametrize("mode", [(), ("--finetune",), ("--reset-data",)])
def test_one_command_starts_from_another_run_and_continues_its_own(run, tmp_path, mode):
    flags = [*TRAINING, *corpus(tmp_path)]
    run("train", *flags, "--save", "first", "--train-iters", 2).ok()
    before = files_in(tmp_path / "first")
    unbroken = run("train", *flags, *mode, "--load", "first").ok()
    flags += [*mode, *SECOND]
    run("train", *flags, "--exit-interval", 4).ok()
    assert (
        "after step 4 from second" in run("train", *flags, "--exit-interval", 7, ranks=2).ok().out
    )
    assert files_in(tmp_path / "first") == before
    shutil.rmtree(tmp_path / "first")
    run("train", *flags, "--load", "./first/").ok()
    assert history(tmp_path / "records") == history(unbroken.folder)


def test_a_folder_that_began_otherwise_is_not_continued(run, tmp_path):
    for name in ("first", "other"):
        run("train", *TRAINING, "--save", name, "--train-iters", 2, "--save-interval", 1).ok()
    run("train", *TRAINING, *SECOND[:4], "--finetune", "--train-iters", 1).ok()
    before = files_in(tmp_path / "second")
    for flags in (
        ["--load", "other", "--finetune"],
        ["--load", checkpoint(tmp_path / "first", 1), "--finetune"],
        ["--load", "first"],
        ["--load", "first", "--reset-data"],
    ):
        run("train", *TRAINING, *flags, "--save", "second").refused("with --load second")
    assert files_in(tmp_path / "second") == before
    run("train", *TRAINING, *SECOND[:4], "--finetune", "--reset-data").refused("not both")
    run("train", *TRAINING, "--reset-data").refused("needs a checkpoint")
    run("train", *TRAINING, "--load", "first", "--reset-data", "--train-iters", 2).refused("raise")


def test_reset_data_equals_one_run_on_both_sets_of_data(run, tmp_path):
    """So the weights, Adam's moments and its count of updates all carry over."""
    tokens = np.random.default_rng(0).integers(0, 67, 8 * 4 * 6 + 1)
    flags = [*TRAINING, "--mock-data=false", "--shuffle=false", "--train-iters", 6]
    parts = {"whole": tokens, "start": tokens[: 8 * 4 * 2 + 1], "rest": tokens[8 * 4 * 2 :]}
    data = {k: ("--data-path", write_megatron(tmp_path / k, part)) for k, part in parts.items()}
    whole = run("train", *flags, *data["whole"], "--save", "unbroken").ok()
    run("train", *flags, *data["start"], *IN_PLACE, "--exit-interval", 2).ok()
    run("train", *flags, *data["rest"], *IN_PLACE[:4]).refused("other data", "--reset-data")
    for _ in range(2):
        run("train", *flags, *data["rest"], *IN_PLACE, "--reset-data", "--exit-interval", 4).ok()
    assert history(tmp_path / "records") == history(whole.folder)
    ours, theirs = (tensors_in(checkpoint(tmp_path / name, 6)) for name in ("saved", "unbroken"))
    assert ours == theirs
    run("train", *flags, *data["whole"], *IN_PLACE[:4], "--reset-data").refused("other data")


def test_reset_data_takes_another_length_and_counts_epochs_from_there(run, tmp_path):
    flags = [*TRAINING[:7], *corpus(tmp_path)]
    run("train", *flags, "--save", "first").ok()
    second = run("train", *flags, "--load", "first", "--reset-data", "--seq-length", 16).ok()
    assert second.column("step") == [7, 8, 9]
    assert second.column("consumed_tokens") == [192 + 64, 192 + 128, 192 + 192]


def test_wsd_warms_up_holds_and_decays_in_a_line(run):
    flags = [*NO_RATE, "--lr", 1e-2, "--min-lr", 2e-3, "--lr-warmup-iters", 2]
    wsd = [*flags, "--lr-decay-style", "WSD"]
    rates = run("train", *wsd, "--lr-wsd-decay-iters", 4).ok().column("lr")
    assert rates == pytest.approx(np.array([5, 10, 10, 10, 10, 10, 8, 6, 4, 2]) * 1e-3)
    assert run("train", *wsd).ok().column("lr")[-2:] == [1e-2, 2e-3]
    run("train", *wsd, "--lr-wsd-decay-iters", 9).refused("does not fit")
    run("train", *flags, "--lr-wsd-decay-iters", 4).refused("needs --lr-decay-style wsd")


def test_a_longer_wsd_run_equals_one_that_was_planned_so(run):
    flags = [*NO_RATE, "--lr-decay-style", "wsd", "--lr-wsd-decay-iters", 3, "--lr", 1e-2]
    planned = run("train", *flags, "--train-iters", 14).ok()
    run("train", *flags, "--save", "saved", "--exit-interval", 7).ok()
    resumed = run("train", *NO_RATE, "--load", "saved", "--train-iters", 14).ok()
    assert history(resumed.folder) == history(planned.folder)[7:]


@pytest.mark.parametrize(
    ("first", "second", "steps"),
    [
        (("--epochs", 1, "--exit-interval", 3), ("--epochs", 1, "--micro-batches", 1), 12),
        (("--train-iters", 6, "--exit-interval", 3), ("--train-iters", 30), 27),
        (("--train-iters", 30, "--exit-interval", 3), ("--train-iters", 20), 17),
        (("--train-iters", 3), ("--train-iters", 6), 3),
    ],
)
def test_the_rate_goes_on_from_where_it_was(run, tmp_path, first, second, steps):
    flags = [*TRAINING[:7], *corpus(tmp_path), "--lr-warmup-fraction", 0.1]
    before = run("train", *flags, *first, "--save", "saved").ok().column("lr")
    rates = [before[-1], *run("train", *flags, *second, "--load", "saved").ok().column("lr")]
    assert len(rates) == steps + 1
    assert all(-3e-4 * 1.6 / steps < change <= 0 for change in np.diff(rates))
    assert rates[-1] == pytest.approx(3e-5)


def test_a_rate_flag_that_changes_is_obeyed_and_the_others_stay(run):
    flags = ["--lr", 1e-2, "--min-lr", 1e-4, "--lr-decay-style", "linear"]
    run("train", *NO_RATE, *flags, "--save", "saved", "--exit-interval", 5).ok()
    resumed = run("train", *NO_RATE, "--load", "saved", "--lr", 0.1).ok()
    assert resumed.column("lr") == pytest.approx(np.linspace(0.1, 1e-4, 11)[6:])
    tuned = run("train", *NO_RATE, "--load", "saved", "--finetune").ok()
    assert tuned.column("lr")[-1] == pytest.approx(3e-5)


@pytest.mark.parametrize("earlier", [("--lr-warmup-fraction", 0.5), ("--lr-decay-iters", 4)])
def test_a_phase_of_decay_is_not_shaped_by_the_length_of_the_first(run, earlier):
    first = ["--train-iters", 6, "--lr-decay-style", "constant", *earlier]
    run("train", *NO_RATE, *first, "--save", "first").ok()
    second = ["--train-iters", 20, "--lr-decay-style", "wsd", "--lr-wsd-decay-iters", 2]
    rates = run("train", *NO_RATE, *second, "--load", "first").ok().column("lr")
    assert rates == pytest.approx([3e-4] * 12 + [1.65e-4, 3e-5])


def test_a_finished_epoch_stays_finished_under_another_batch(run, tmp_path):
    flags = [*TRAINING[:5], *corpus(tmp_path), *IN_PLACE]
    run("train", *flags, "--micro-batches", 4).ok()
    assert "Nothing to train" in run("train", *flags, "--micro-batches", 5).ok().out


def test_damage_after_reset_data_goes_back_and_resets_again(run, tmp_path):
    run("train", *TRAINING, *IN_PLACE, "--exit-interval", 2).ok()
    flags = [*TRAINING, *corpus(tmp_path), *IN_PLACE, "--reset-data"]
    run("train", *flags).ok()
    unbroken = history(tmp_path / "records")
    state = checkpoint(tmp_path / "saved", 10) / "state-00000.safetensors"
    state.write_bytes(state.read_bytes()[:-4] + b"oops")
    assert "which is damaged" in run("train", *flags).ok().out
    assert history(tmp_path / "records") == unbroken


@pytest.mark.parametrize("style", ["linear", "cosine", "wsd"])
def test_no_step_has_a_rate_of_zero(run, style):
    flags = [*NO_RATE, "--min-lr", 0, "--lr-decay-style", style]
    rates = run("train", *flags).ok().column("lr")
    assert 0 < rates[-1] == min(rates) <= 3e-4 / 2
    run("train", *flags, "--lr-decay-iters", 5).refused("would change nothing")


def test_the_number_of_checkpoints_to_keep_lasts(run, tmp_path):
    flags = [*TRAINING, *IN_PLACE, "--save-interval", 1]
    run("train", *flags, "--keep-checkpoints", 10, "--train-iters", 6).ok()
    for last in (7, 8):
        run("train", *flags, "--train-iters", last).ok()
    assert steps_in(tmp_path / "saved") == list(range(1, 9))
    run("train", *flags, "--keep-checkpoints", 2).ok()
    assert steps_in(tmp_path / "saved") == [9, 10]


def test_more_passes_than_asked_for_are_said(run, tmp_path):
    flags = ["--model", REFERENCES / "tied", *corpus(tmp_path), "--seq-length", 48, "--epochs", 1]
    assert "2 passes over the data's 4" in run("train", *flags, "--micro-batches", 8).ok().out
    assert "passes over" not in run("train", *flags, "--micro-batches", 4).ok().out
