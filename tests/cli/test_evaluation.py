"""The validation loss of train, and the eval command."""

import json
import math
import re

import numpy as np
import pytest
from harness import REFERENCES, command_line, output_of, reference_run, write_megatron
from keeping import IN_PLACE, TRAINING, corpus, files_in, history
from readers import scalars

TIED = ("--model", REFERENCES / "tied", "--precision", "fp32")


def random_samples(path, count):
    return write_megatron(path, np.random.default_rng(count).integers(0, 67, count * 8 + 1)).name


def loss_of_each_sample(run, data):
    """By training at a rate of 0, which shares no code with the sums of validation."""
    flags = ["--data-path", data, "--seq-length", 8, "--micro-batches", 1, "--shuffle=false"]
    return run("train", *TIED, *flags, "--lr", 0).ok().column("loss")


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
    assert [line["step"] for line in evaluated if line.pop("initial_val_loss", None)] == [1]
    assert [line["step"] for line in evaluated if line.pop("val_loss", None)] == [4, 8, 10]
    assert evaluated == history(run("train", *TRAINING).ok().folder)


def test_it_needs_validation_data(run):
    run("train", *TRAINING, "--eval-interval", 1).refused("--eval-interval needs validation data")


def test_the_loss_before_step_1_is_in_every_record(run, tmp_path):
    expected, flags = reference_run("tied", tmp_path)
    result = run("train", *flags, "--valid-data-path", "tied", "--eval-iters", 1).ok()
    first, last = result.metrics()[0]["initial_val_loss"], result.metrics()[-1]["val_loss"]
    assert first == pytest.approx(expected["loss"][0], abs=1e-5)
    assert result.column("step") == [1, 2, 3]
    assert f"before step 1: validation loss {first:.4f}" in result.out
    assert result.record("summary.json")["val_loss"] == last
    assert dict(scalars(result.folder)["val_loss"]) == pytest.approx({0: first, 3: last})
    curve = re.search(r'"val_loss":(\[\[.*?]])', (result.folder / "report.html").read_text())
    assert [(point[0], point[2]) for point in json.loads(curve[1])] == [(0, first), (3, last)]


def test_a_new_phase_has_a_loss_before_its_first_step(run):
    flags = [*TRAINING, "--split", "9,1"]
    last = run("train", *flags, "--save", "first").ok().metrics()[-1]
    phase = run("train", *flags, "--load", "first", "--reset-data", "--train-iters", 11).ok()
    assert phase.column("initial_val_loss") == [last["val_loss"]]


def test_each_source_of_a_blend_has_its_loss(run, tmp_path):
    a, b = random_samples(tmp_path / "a", 11), random_samples(tmp_path / "b", 3)
    each = {name: loss_of_each_sample(run, name) for name in (a, b)}
    flags = [*TIED, "--seq-length", 8, "--micro-batches", 2, "--data-parallel-size", 2]

    # Training's validation follows the weights: two batches of four are six of a and two of b.
    blend = ["--valid-data-path", "3,a,1,b", "--eval-iters", 2]
    trained = run("train", *flags, *blend, "--mock-data", "--lr", 0, "--train-iters", 1, ranks=2)
    (line,) = trained.ok().metrics()
    by_source = {a: np.mean(each[a][:6]), b: np.mean(each[b][:2])}
    assert line["val_loss_by_source"] == pytest.approx(by_source)
    assert line["initial_val_loss_by_source"] == line["val_loss_by_source"]
    assert line["val_loss"] == pytest.approx(np.mean(each[a][:6] + each[b][:2]))
    assert f"{line['val_loss_by_source'][b]:.4f} on b" in trained.out

    summary = run("eval", *flags, *blend, ranks=2).ok().record("summary.json")
    assert summary["val_loss_by_source"] == pytest.approx({k: np.mean(v) for k, v in each.items()})
    assert summary["val_loss"] == pytest.approx(np.mean(each[a] + each[b]))
    assert summary["samples"] == 14


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (None, ["--micro-batches", 1, "--micro-batch-size", 3]),
        (3, ["--schedule", "auto"]),
        (4, ["--micro-batches", 2, "--data-parallel-size", 2]),
    ],
)
def test_eval_gives_the_loss_of_transformers_in_any_batches(run, tmp_path, device, ranks, layout):
    expected = json.loads((REFERENCES / "tied" / "expected.json").read_text())
    first_batch = [*np.ravel(expected["inputs"][0]), expected["targets"][0][-1][-1]]
    data = ["--data-path", write_megatron(tmp_path / "data", first_batch), "--seq-length", 13]
    result = run("eval", *TIED, *data, *layout, ranks=ranks, device=device).ok()
    summary = result.record("summary.json")
    assert summary["val_loss"] == pytest.approx(expected["loss"][0], abs=1e-5)
    assert summary["perplexity"] == pytest.approx(math.exp(summary["val_loss"]))
    assert (summary["samples"], summary["targets"]) == (5, 65)
    assert f"{summary['val_loss']:.4f}" in result.out


def test_eval_takes_the_flag_file_of_a_run_and_leaves_its_files_alone(run, tmp_path):
    flags = [*TRAINING, *corpus(tmp_path), "--split", "3,1", "--device", "cpu", *IN_PLACE]
    (tmp_path / "flags").write_text(" ".join(map(str, flags)))
    output_of(command_line(["train", "--flagfile", "flags"]), tmp_path)
    before = [files_in(tmp_path / folder) for folder in ("saved", "records")]

    output_of(command_line(["eval", "--flagfile", "flags"], ranks=2), tmp_path)
    (path,) = tmp_path.glob("runs/*/summary.json")
    summary = json.loads(path.read_text())
    assert (summary["checkpoint_step"], summary["samples"]) == (10, 6)
    assert summary["val_loss"] == pytest.approx(history(tmp_path / "records")[-1]["val_loss"])
    assert [files_in(tmp_path / folder) for folder in ("saved", "records")] == before

    other = random_samples(tmp_path / "other", 7)
    run("eval", "--flagfile", "flags", "--data-path", other, "--output-dir", "whole").ok()
    whole = json.loads((tmp_path / "whole" / "summary.json").read_text())
    alone = run("eval", "--load", "saved", "--data-path", other, "--seq-length", 8).ok()
    assert whole["samples"] == 7
    assert alone.record("summary.json")["val_loss"] == pytest.approx(whole["val_loss"])


def test_eval_says_what_is_missing(run):
    run("eval", *TIED).refused("nothing to evaluate: give --data-path")
    run("eval", "--mock-data", "--load", "nowhere").refused("nowhere")
    assert "add --load saved" in run("eval", *TRAINING, "--save", "saved").ok().err
