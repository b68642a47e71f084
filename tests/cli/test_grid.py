"""Data and tensor parallelism, from the command line."""

import json
import re

import numpy as np
import pytest
from harness import EMULATES, REFERENCES, SMALL, read_safetensors, reference_run, write_megatron
from keeping import IN_PLACE, checkpoint, export, files_in, history, tensors_in


def grid(data, pipeline, tensor):
    """Flags, and the number of ranks."""
    return [
        "--data-parallel-size",
        data,
        "--tensor-parallel-size",
        tensor,
    ], data * pipeline * tensor


def state_in(folder):
    """A checkpoint's tensors by name, put together from their blocks."""
    blocks = {}
    for key, (_, shape, data) in tensors_in(folder).items():
        name, *bounds = re.split(r"[\[:,\]]", key)
        values = np.frombuffer(data, np.float32)
        rows, cols = shape if shape[0] > 1 else shape[::-1]
        top, bottom, left, right = map(int, bounds[:4]) if bounds else (0, rows, 0, cols)
        blocks.setdefault(name, []).append((top, bottom, left, right, values))
    state = {}
    for name, parts in blocks.items():
        whole = np.full((max(p[1] for p in parts), max(p[3] for p in parts)), np.nan, np.float32)
        assert sum(part[4].size for part in parts) == whole.size, name
        for top, bottom, left, right, values in parts:
            whole[top:bottom, left:right] = values.reshape(bottom - top, right - left)
        state[name] = whole
    return state


def assert_close(ours, theirs, tolerance, suffix=""):
    assert ours.keys() == theirs.keys()
    for name in (name for name in theirs if name.endswith(suffix)):
        assert np.linalg.norm(ours[name] - theirs[name]) <= tolerance * np.linalg.norm(theirs[name])


@pytest.fixture
def training(tmp_path):
    """Shuffled data whose validation part does not fill its last batch."""
    tokens = write_megatron(tmp_path / "tokens", np.random.default_rng(0).integers(0, 256, 4001))
    return [
        *("--model", "tiny", "--data-path", tokens, "--split", "9,1", "--seq-length", 16),
        *("--global-batch-size", 12, "--train-iters", 4, "--lr", 1e-3, "--deterministic"),
    ]


@pytest.mark.slow
def test_a_run_moves_through_grids_and_follows_one_rank(run, tmp_path, training):
    training += ["--eval-interval", 1]
    unbroken = run("train", *training, "--save", "unbroken").ok()
    for sizes in [(2, 2, 2), (3, 1, 1), (1, 2, 2), (1, 1, 1)]:
        flags, ranks = grid(*sizes)
        run("train", *training, *IN_PLACE, *flags, "--exit-interval", 1, ranks=ranks).ok()
    for ours, theirs in zip(history(tmp_path / "records"), history(unbroken.folder), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-5)
    ours, theirs = (state_in(checkpoint(tmp_path / name, 4)) for name in ("saved", "unbroken"))
    assert_close(ours, theirs, 1e-3)


def test_a_checkpoint_crosses_grids_without_losing_a_bit(run, tmp_path, training):

    first, ranks = grid(2, 1, 2)
    run("train", *training, *first, "--save", "first", "--exit-interval", 2, ranks=ranks).ok()
    second, ranks = grid(3, 2, 1)
    second += ["--load", "first", "--save", "second", "--train-iters", 2, "--export", "live"]
    run("train", *training, *second, ranks=ranks).ok()
    ours, theirs = (state_in(checkpoint(tmp_path / name, 2)) for name in ("first", "second"))
    assert_close(ours, theirs, 0)
    export(tmp_path, "--load", "first", "--export", "stored").ok()
    assert tensors_in(tmp_path / "live") == tensors_in(tmp_path / "stored")


@pytest.mark.parametrize("precision", ["bf16", "fp8"])
@pytest.mark.slow
def test_another_pipeline_in_the_grid_resumes_bit_for_bit(run, tmp_path, training, precision):
    flags = [*training, *grid(2, 1, 2)[0], "--precision", precision, "--train-iters", 2]
    unbroken = run("train", *flags, "--save", "unbroken", ranks=4).ok()
    run("train", *flags, *IN_PLACE, "--exit-interval", 1, "--schedule", "zb-h1", ranks=8).ok()
    run("train", *flags, *IN_PLACE, ranks=4).ok()
    assert history(tmp_path / "records") == history(unbroken.folder)
    ours, theirs = (tensors_in(checkpoint(tmp_path / name, 2)) for name in ("saved", "unbroken"))
    assert ours == theirs


@pytest.mark.parametrize("name", ["untied", "gpt2"])
def test_hugging_face_weights_go_in_and_out_of_a_grid(run, tmp_path, name):
    expected, flags = reference_run(name, tmp_path)
    sizes, ranks = grid(2, 1, 2)
    flags += [*sizes, "--micro-batches", expected["micro_batches"] // 2]
    losses = run("train", *flags, ranks=ranks).ok().column("loss")
    assert losses == pytest.approx(expected["loss"], abs=1e-5)
    run("train", *flags, "--train-iters", 0, "--export", "hf", ranks=ranks).ok()
    assert tensors_in(tmp_path / "hf") == read_safetensors(REFERENCES / name / "model.safetensors")


def test_damage_to_one_optimizer_shard_sends_all_ranks_back_a_step(run, tmp_path, training):
    flags, ranks = grid(2, 1, 1)
    flags += [*training, *IN_PLACE, "--save-interval", 2]
    run("train", *flags, ranks=ranks).ok()
    whole = files_in(checkpoint(tmp_path / "saved", 4))
    share = checkpoint(tmp_path / "saved", 4) / "state-00001.safetensors"
    share.write_bytes(share.read_bytes()[:-4] + b"\1\2\3\4")
    assert "Resumed after step 2" in run("train", *flags, ranks=ranks).ok().out
    assert share.read_bytes() == whole[share.relative_to(share.parent)]


@pytest.mark.gpu
@pytest.mark.parametrize("link", ["nccl", "copy", "mpi"])
@pytest.mark.parametrize("sizes", [(2, 2, 1), (1, 2, 2), (2, 2, 2)])
@pytest.mark.slow_if_emulated
def test_gradients_on_a_grid_of_gpus_match_one_rank(run, tmp_path, training, sizes, link):
    """After one step, Adam's momentum is a tenth of the gradient."""
    training += ["--train-iters", 1, "--clip-grad", 0, "--seq-length", 8 if EMULATES else 128]
    run("train", *training, "--save", "alone", device="cuda").ok()
    flags, ranks = grid(*sizes)
    flags += ["--link", link, "--save", "grid"]
    run("train", *training, *flags, ranks=ranks, device="cuda").ok()
    ours, theirs = (state_in(checkpoint(tmp_path / name, 1)) for name in ("grid", "alone"))
    assert_close(ours, theirs, 0.03, suffix=".momentum")


@pytest.mark.slow
def test_auto_plans_a_grid_from_measured_costs_and_plan_agrees(run):
    sizes, ranks = grid(2, 2, 2)
    flags = [*SMALL, *sizes, "--schedule", "auto"]
    result = run("train", *flags, "--train-iters", 1, ranks=ranks).ok()
    assert result.record("costs.json")["replicas_ms_per_byte"] > 0
    plan = run("plan", *flags, "--ranks", ranks, "--costs-from", result.folder, "--json").ok()
    planned = [rank["memory_bytes"] for rank in json.loads(plan.out)["ranks"]]
    summary = result.record("summary.json")
    assert [rank["peak_memory_bytes"] for rank in summary["ranks"]] == list(np.repeat(planned, 4))
    assert summary["settings"]["global_batch_size"] == 8


@pytest.mark.parametrize(
    ("ranks", "flags", "message"),
    [
        (
            6,
            ["--data-parallel-size", 4],
            "start a multiple of 4, or make the product one of 1, 2, 3, 6",
        ),
        (
            4,
            ["--tensor-parallel-size", 4],
            "the 2 key and value heads; the sizes that fit are 1, 2",
        ),
        (2, ["--tensor-parallel-size", 2, "--seq-length", 7], "the 7 tokens of a micro-batch"),
        (2, ["--data-parallel-size", 2, "--global-batch-size", 7], "such as 6 or 8"),
    ],
)
def test_sizes_that_do_not_divide_are_refused_with_those_that_would(run, ranks, flags, message):
    run("plan", "--model", "tiny", "--ranks", ranks, *flags).refused(message)


def test_plan_ranks_the_grids_and_its_flags_repeat_the_best(run):
    flags = ["--model", "llama-3-70b", "--ranks", 64, "--global-batch-size", 64, "--json"]
    grids = json.loads(run("plan", *flags, device="cuda").out)["grids"]
    sizes = {
        (g["data_parallel_size"], g["pipeline_size"], g["tensor_parallel_size"]) for g in grids
    }
    assert sizes == {
        (64 // (p * t), p, t) for t in (1, 2, 4, 8) for p in 2 ** np.arange(7) if p * t <= 64
    }
    fitting = [g["tokens_per_s"] for g in grids if g["fits"]]
    assert (
        fitting
        == sorted(fitting, reverse=True)
        == [g["tokens_per_s"] for g in grids[: len(fitting)]]
    )
    # 6 bytes of weights and gradients a parameter cannot fit 80 GB on fewer than six ranks.
    assert all(g["pipeline_size"] * g["tensor_parallel_size"] > 5 for g in grids if g["fits"])
    best = json.loads(run("plan", *flags, *grids[0]["flags"].split(), device="cuda").ok().out)
    assert best["step_ms"] == grids[0]["step_ms"]
    # No plan beats the GPUs' peak on 6 FLOPs a parameter and token.
    assert 0.2 < best["tokens_per_s"] * 6 * 69.5e9 / (64 * 989e12) < 0.7


def test_a_thousand_gpus_are_planned_as_a_grid_with_the_assumptions(run):
    flags = ["--model", "llama-3-70b", "--ranks", 1024, "--global-batch-size", 256, "--json"]
    plan = json.loads(run("plan", *flags, device="auto").ok().out)
    assert plan["best"]["command"].startswith("mpirun -np 1024 ")
    assert plan["step_ms"] == plan["best"]["step_ms"] == plan["grids"][0]["step_ms"]
    assert "data-parallel group is a ring" in plan["assumptions"]
