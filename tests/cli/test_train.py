"""Training through the command line: its results and its records."""

import json
import math
import os
import pty
import re
import subprocess

import pytest
from harness import EMULATES, ROOT, SCHEDULES, SMALL, command_line, reference_run


@pytest.mark.parametrize("name", ["untied", "tied"])
def test_matches_transformers(run, tmp_path, device, name):
    expected, flags = reference_run(name, tmp_path)
    losses, norms = run("train", *flags, ranks=3, device=device).ok().curve()
    assert losses == pytest.approx(expected["loss"], abs=1e-5)
    assert norms == pytest.approx(expected["grad_norm"], rel=1e-4)


@pytest.mark.slow_if_emulated
def test_deterministic_runs_agree_bit_for_bit(run, tmp_path, device):
    config = {
        **{"model_type": "llama", "vocab_size": 1001, "hidden_size": 256, "num_hidden_layers": 3},
        **{"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 520},
        "tie_word_embeddings": True,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    flags = ["--model", "config.json", "--mock-data", "--micro-batches", 6, "--train-iters", 3]
    flags += ["--deterministic", "--precision", "bf16"]
    flags += ["--seq-length", 1024 if device == "cuda" and not EMULATES else 24]
    base = run("train", *flags, device=device).ok().curve()
    for ranks, schedule, overlap, more in [
        (2, "fthenb", True, []),
        (3, "1f1b", True, ["--recompute", "--link", "mpi"]),
        (4, "1f1b", False, []),
        (2, "zb-v", True, ["--link", "copy" if device == "cuda" else "mpi"]),
        (3, "auto", True, []),
        (4, "eager1f1b", True, ["--layer-split", "1,0.5,1.5,0"]),
    ]:
        scheduling = ["--schedule", schedule, "--send-recv-overlap", overlap, *more]
        assert run("train", *flags, *scheduling, ranks=ranks, device=device).ok().curve() == base


@pytest.mark.slow_if_emulated
def test_learns_text_and_records_every_rank(run, device):
    flags = ["--model", "tiny", "--data-path", ROOT / "tests" / "cli" / "harness.py", "--lr", 3e-3]
    flags += ["--seq-length", 32, "--micro-batches", 8, "--train-iters", 25]
    result = run("train", *flags, "--lr-warmup-iters", 5, ranks=4, device=device).ok()
    losses = result.column("loss")
    assert losses[0] == pytest.approx(math.log(256), abs=0.15)
    assert losses[-1] < 3.8
    assert result.column("step") == list(range(1, 26))
    assert result.column("consumed_tokens") == [256 * step for step in range(1, 26)]
    assert [result.column("lr")[i] for i in (0, 4, 24)] == pytest.approx([6e-4, 3e-3, 3e-4])
    norm = result.column("grad_norm")[-1]
    assert f"step 25/25  loss {losses[-1]:.4f}  grad norm {norm:.3g}  lr 3.00e-04" in result.out
    assert "\r" not in result.out
    assert "\x1b" not in result.out

    summary = result.record("summary.json")
    assert summary["tokens_per_s"] == pytest.approx(256e3 / summary["step_ms"])
    assert [rank["rank"] for rank in summary["ranks"]] == [0, 1, 2, 3]
    flags += ["--share-gpu", summary["settings"]["share_gpu"]]
    planned = json.loads(run("plan", *flags, "--ranks", 4, "--json", device=device).ok().out)
    for rank, plan in zip(summary["ranks"], planned["ranks"], strict=True):
        parts = rank["compute_ms"] + rank["exposed_comm_ms"] + rank["idle_ms"]
        assert parts == pytest.approx(rank["step_ms"], rel=1e-3)
        assert rank["peak_memory_bytes"] == plan["memory_bytes"]
        assert re.search(
            rf"{rank['rank']} +{rank['host']} +{re.escape(rank['device'])}", result.out
        )
        if device == "cuda":
            assert rank["uuid"] in result.out
            assert rank["device_memory_bytes"] > rank["peak_memory_bytes"]


def test_a_terminal_gets_one_progress_line(run):
    _, words = run.words("train", [*SMALL, "--train-iters", 20], "cpu")
    terminal, far_end = pty.openpty()
    with subprocess.Popen(command_line(words, 2), stdout=far_end, stdin=subprocess.DEVNULL):
        os.close(far_end)
        shown = subprocess.run(["cat"], stdin=terminal, capture_output=True, check=False).stdout
    os.close(terminal)
    (line,) = [line for line in shown.split(b"\n") if b" loss " in line]
    assert b"\rstep 20/20" in line


def test_saved_flags_repeat_the_run_and_earlier_records_are_kept(run, tmp_path):
    text = tmp_path / 'it\'s, a #1 "text".txt'
    text.write_text("the quick brown fox " * 20)
    flags = ["--model", "tiny", "--data-path", text, "--seq-length", 8, "--lr", 1 / 3e3]
    first = run("train", *flags, "--global-batch-size", 10, "--micro-batch-size", 2).ok()
    curve = first.curve()
    assert len(curve[0]) == 5  # one epoch of 49 samples
    run("train", "--flagfile", first.folder / "run.flags", "--output-dir", first.folder).ok()
    assert first.curve() == curve
    assert len((first.folder / "earlier" / "metrics.jsonl").read_text().splitlines()) == 5


@pytest.mark.slow_if_emulated
def test_bench_covers_schedules_and_overlap_in_one_launch(run, device):
    result = run(
        "bench", *SMALL, "--micro-batches", 9, "--train-iters", 2, ranks=4, device=device
    ).ok()
    rows = {
        (row["schedule"], row["overlap"]): row for row in result.record("bench.json")["results"]
    }
    assert set(rows) == {(name, overlap) for name in SCHEDULES for overlap in (False, True)}
    for (name, overlap), row in rows.items():
        assert 0 < row["step_ms_min"] <= row["step_ms"] <= row["step_ms_max"]
        assert row["predicted_ms"] > 0
        assert re.search(
            rf"\n{name} +{'on' if overlap else 'off'} +{row['step_ms']:.1f}", result.out
        )
    memory = [rows[name, True]["peak_memory_bytes"] for name in ("1f1b", "eager1f1b", "fthenb")]
    assert memory == sorted(set(memory))


def test_bench_prints_json_alone(run):
    result = run("bench", *SMALL, "--json", "--schedule", "1F1B", "--train-iters", 1).ok()
    assert [row["schedule"] for row in json.loads(result.out)["results"]] == ["1f1b", "1f1b"]


@pytest.mark.real_gpu
def test_llama_1b_learns_text_over_nccl(run):
    """It needs 40 GiB over the four ranks."""
    flags = [
        "--model",
        "llama-1b",
        "--data-path",
        ROOT / "docs" / "*.md",
        "--schedule",
        "eager1f1b",
    ]
    flags += ["--train-iters", 20, "--lr-warmup-iters", 5]
    losses = run("train", *flags, ranks=4, device="cuda").ok().column("loss")
    assert losses[0] > 11
    assert losses[-1] < math.log(256)


@pytest.mark.real_gpu
@pytest.mark.parametrize("percent", [33, 20, 16])
@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_any_share_of_a_gpu_computes_whole_matmuls(run, percent, precision):
    """cuBLASLt offers kernels that skip tiles on these shares of an H100."""
    flags = ["--model", "smollm2-135m", "--mock-data", "--micro-batches", 2, "--train-iters", 1]
    flags += ["--seq-length", 1024, "--precision", precision]
    expected = run("train", *flags, device="cuda").ok().curve()
    env = {"CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": str(percent)}
    result = run("train", *flags, "--link", "copy", ranks=3, device="cuda", env=env)
    losses, norms = result.ok().curve()
    assert losses == pytest.approx(expected[0], rel=1e-3)
    assert norms == pytest.approx(expected[1], rel=2e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("queues", [1, 2])
@pytest.mark.slow_if_emulated
def test_nccl_finishes_with_few_hardware_queues(run, queues):
    flags = [*SMALL, "--seq-length", 4 if EMULATES else 2048, "--micro-batches", 12]
    flags += ["--train-iters", 1, "--schedule", "1f1b,eager1f1b,zb-h2"]
    env = {"CUDA_DEVICE_MAX_CONNECTIONS": str(queues)}
    result = run("bench", *flags, "--timeout-s", 20, ranks=4, device="cuda", env=env).ok()
    assert result.record("bench.json")["settings"]["link"] == "nccl"
