"""`--schedule auto`, schedule files, and what `plan` draws."""

import json
import re
from xml.etree import ElementTree

import pytest
from harness import SCHEDULES, SMALL


def test_auto_leaves_at_most_a_quarter_of_1f1bs_idle_time(run):
    flags = ["--ranks", 4, "--micro-batches", 16, "--costs", "1,1,1,0.5", "--json"]
    auto, named = (
        json.loads(run("plan", *flags, "--schedule", name).ok().out)["makespan"] - 48
        for name in ("auto", "1f1b")
    )
    assert auto == 4.5
    assert auto <= named / 4


def test_plan_compares_every_schedule_and_draws_the_timeline(run, tmp_path):
    flags = ["--ranks", 2, "--micro-batches", 3, "--costs", "1,1,1,0"]
    out = run("plan", *flags, "--svg", "plan.svg").ok().out
    assert f"   1  {'.' * 8}{'F' * 8}{'B' * 16}{'f' * 8}{'b' * 16}" in out
    assert re.findall(r"^(\S+) +[24] +\d", out, re.MULTILINE) == list(SCHEDULES)
    titles = [node.text for node in ElementTree.parse(tmp_path / "plan.svg").findall(".//{*}title")]
    assert len(titles) == 12
    assert "1B0: 2 to 4" in titles


@pytest.mark.slow_if_emulated
def test_auto_stays_under_a_limit_and_plan_repeats_it_from_the_saved_costs(run, device):
    flags = [*SMALL, "--seq-length", 128, "--micro-batches", 8, "--schedule", "auto"]
    limit = 0.012 if device == "cpu" else 0.045
    flags += ["--memory-limit-gib", limit]
    result = run("train", *flags, "--train-iters", 1, ranks=3, device=device).ok()
    summary = result.record("summary.json")
    flags += ["--ranks", 3, "--costs-from", result.folder, "--json"]
    flags += ["--share-gpu", summary["settings"]["share_gpu"]]
    plan = json.loads(run("plan", *flags, device=device).ok().out)
    assert plan["layer_split"] == summary["settings"]["layer_split"]
    for rank, planned in zip(summary["ranks"], plan["ranks"], strict=True):
        assert rank["peak_memory_bytes"] == planned["memory_bytes"] <= limit * 2**30
    other = run("plan", *flags, "--seq-length", 64, device=device)
    other.refused("this plan is for 1 x 64 tokens")


def test_autos_timing_run_stays_under_the_limit(run):
    limit = 0.0042  # which one block with the embedding and the head would pass
    flags = [*SMALL, "--schedule", "auto", "--train-iters", 0, "--memory-limit-gib", limit]
    result = run("train", *flags, "--vmodule", "measure_costs=1", ranks=4).ok()
    timed = re.findall(r"in an arena of (\d+) bytes", result.err)
    assert len(timed) == 4 * 2
    assert max(map(int, timed)) <= limit * 2**30


def test_a_delayed_link_is_measured_and_named(run):
    flags = [*SMALL, "--schedule", "1f1b", "--train-iters", 1, "--link-delay-ms", 30]
    result = run("bench", *flags, ranks=2).ok()
    assert result.record("costs.json")["latency_ms"] >= 30
    assert result.record("bench.json")["settings"]["link_delay_ms"] == 30
    assert "mpi, delayed by 30 ms" in result.out


def test_a_schedule_that_plan_wrote_trains_like_one_rank(run):
    sizes = ["--micro-batches", 5, "--costs", "1,1,1,0"]
    run("plan", "--ranks", 2, *sizes, "--schedule", "zb-v", "--csv", "Mine.CSV").ok()
    flags = [
        "--model",
        "tiny",
        "--mock-data",
        "--seq-length",
        8,
        "--train-iters",
        2,
        "--deterministic",
    ]
    expected = run("train", *flags, "--micro-batches", 5).ok().curve()
    assert run("train", *flags, "--schedule", "Mine.CSV", ranks=2).ok().curve() == expected


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("0F0,0B0\n1F0,1B0", [], "is for 2 ranks and 1 micro-batches, but the run has 1 and 1"),
        ("0F0,0B0,0B0", [], "rank 0: 0F0 [0B0][0B0]"),
        ("0F0,0B0,2F0,2B0", [], "job 1F0 is missing"),
        ("0F0,0F1,0B1,0B0", ["--deterministic"], "needs gradients added in order"),
        ("0F0,0B0", ["--micro-batches", 2], "the run has 1 and 2"),
    ],
)
def test_a_bad_schedule_file_is_refused(run, tmp_path, text, flags, message):
    (tmp_path / "s.csv").write_text(text)
    result = run("train", "--model", "tiny", "--mock-data", "--schedule", "s.csv", *flags)
    result.refused("s.csv", message)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--ranks", 1024, "--micro-batches", 10**5], "at most 1048576"),
        (["--ranks", 1024, "--micro-batches", 1000, "--schedule", "auto"], "at most 65536"),
        (
            ["--ranks", 1024, "--schedule", "interleaved", "--stages-per-rank", 64],
            "1 to 1024 stages",
        ),
        (["--ranks", 4, "--schedule", "zb-v", "--stages-per-rank", 3], "not --stages-per-rank 3"),
    ],
)
def test_absurd_sizes_are_refused_with_the_limit(run, flags, message):
    run("plan", "--costs", "1,1,1,0", *flags).refused(message)
