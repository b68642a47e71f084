"""The breakdown, the trace, the scalars and the debug logs, as their readers see them."""

import json
import os
import re
import shlex
import subprocess
import time

import pytest
import readers
from harness import SMALL, command_line, on_rank

GRID = ("--data-parallel-size", 2, "--tensor-parallel-size", 2)
SLICES = (
    "slice join thread_track t on t.id = track_id "
    "join thread using (utid) join process using (upid)"
)


@pytest.fixture(scope="module")
def perfetto():
    with readers.chromium() as browser:
        yield readers.TraceProcessor(browser)


def traced_steps(folder):
    events = json.loads((folder / "trace.json").read_text())["traceEvents"]
    return [
        event["args"]["step"]
        for event in events
        if event.get("cat") == "step" and event["pid"] == 1
    ]


def wait_for_report(job, folder):
    deadline = time.monotonic() + 120
    while not (folder / "report.html").exists():
        assert job.poll() is None
        assert time.monotonic() < deadline
        time.sleep(0.02)


def arrows(trace):
    """The process and the slice at each end."""
    ends = f"(select slice.id, pid, slice.name from {SLICES})"
    return trace.query(
        f"select a.pid as p, a.name as m, b.pid as q, b.name as n from flow "
        f"join {ends} a on a.id = slice_out join {ends} b on b.id = slice_in"
    )


def arrow_lengths_ms(trace):
    """From the producer's end to the consumer's start, shortest first."""
    rows = trace.query(
        "select (b.ts - a.ts - a.dur) / 1e6 as ms from flow "
        "join slice a on a.id = slice_out join slice b on b.id = slice_in order by ms"
    )
    return [ms for (ms,) in rows]


def test_the_trace_agrees_with_the_summary_and_the_metrics(run, perfetto, device):
    flags = [*SMALL, "--train-iters", 7, "--profile-step-start", 3, "--profile-step-end", 7]
    result = run("train", *flags, "--schedule", "zb-h1", ranks=3, device=device).ok()
    trace = perfetto.load(result.folder / "trace.json")
    ranks = result.record("summary.json")["ranks"]
    assert trace.query("select name from process where pid > 0 order by pid") == [
        (f"rank {rank['rank']} on {rank['host']}, {rank['device']}",) for rank in ranks
    ]
    tracks = trace.query(f"select distinct thread.name from {SLICES} where pid = 2 order by tid")
    links = [f"{way} rank {peer}" for peer in (0, 2) for way in ("receive from", "send to")]
    assert [name for (name,) in tracks] == ["steps", "compute", "host", *links]

    for rank in ranks:
        mine = f"from {SLICES} where pid = {rank['rank'] + 1}"
        steps = trace.query(
            f"select dur / 1e6 as ms, slice.name {mine} and category = 'step' order by ts"
        )
        if rank["rank"] == 0:
            assert [ms for ms, _ in steps] == pytest.approx(result.column("step_ms")[2:], rel=0.02)
        step_ms, name = sorted(steps)[2]
        parts = rank["compute_ms"] + rank["exposed_comm_ms"] + rank["idle_ms"]
        assert parts == pytest.approx(step_ms, rel=0.02)
        mine += f" and extract_arg(slice.arg_set_id, 'args.step') = {name.split()[1]}"
        for part, names in [("forward", "?F*"), ("input_grad", "?I*"), ("weight_grad", "?W*")]:
            ((ms,),) = trace.query(
                f"select sum(dur) / 1e6 as ms {mine} and slice.name glob '{names}'"
            )
            assert rank["compute_parts_ms"][part] == pytest.approx(ms, abs=1e-3)
        assert sum(rank["memory_bytes"].values()) == rank["peak_memory_bytes"]
        ((peak,),) = trace.query(
            "select max(value) as peak from counter "
            "join process_counter_track t on t.id = track_id join process using (upid) "
            f"where pid = {rank['rank'] + 1} and t.name glob '*activations'"
        )
        assert peak == pytest.approx(rank["memory_bytes"]["activations"], rel=1e-3)

    forwards = [(s + 1, f"{s}F{m}", s + 2, f"{s + 1}F{m}") for s in (0, 1) for m in range(4)]
    backwards = [(s + 2, f"{s + 1}I{m}", s + 1, f"{s}I{m}") for s in (0, 1) for m in range(4)]
    assert sorted(arrows(trace)) == sorted(5 * (forwards + backwards))
    assert arrow_lengths_ms(trace)[0] > 0  # no job starts before its input was made

    scalars = readers.scalars(result.folder)
    for key in ("loss", "grad_norm", "lr", "tokens_per_s", "step_ms"):
        assert scalars[key] == [
            (n + 1, pytest.approx(value)) for n, value in enumerate(result.column(key))
        ]
    ((compute,),) = trace.query(
        "select sum(dur) / 3e6 as ms from slice where category in ('compute', 'optimizer') "
        "and extract_arg(arg_set_id, 'args.step') = 7"
    )
    assert scalars["breakdown/compute_ms"][6] == (7, pytest.approx(compute, rel=1e-3))


def test_a_rank_with_another_clock_is_aligned(run, perfetto):
    """A time namespace sets rank 1's steady clock an hour ahead, as on another host."""
    unshare = "unshare --time --monotonic 3600"
    if subprocess.run(f"{unshare} true", shell=True, capture_output=True, check=False).returncode:
        pytest.skip("namespaces cannot be made here: time")
    flags = [*SMALL, "--train-iters", 1, "--link-delay-ms", 100]
    result = run("train", *flags, ranks=3, wrapper=on_rank(1, f'set -- {unshare} "$@"')).ok()
    lengths = arrow_lengths_ms(perfetto.load(result.folder / "trace.json"))
    assert len(lengths) == 16
    assert 50 < lengths[0] <= lengths[-1] < result.column("step_ms")[0]


def test_a_grid_with_tied_weights_is_traced_whole(run, perfetto, tmp_path):
    config = {"model_type": "llama", "vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2}
    config |= {"num_attention_heads": 2, "intermediate_size": 64, "tie_word_embeddings": True}
    (tmp_path / "config.json").write_text(json.dumps(config))
    result = run("train", *SMALL, *GRID, "--model", "config.json", "--train-iters", 1, ranks=8).ok()
    trace = perfetto.load(result.folder / "trace.json")
    found = arrows(trace)
    assert len(found) == 4 * (2 * 4 + 2)
    assert all(abs(sender - receiver) == 4 for sender, _, receiver, _ in found)
    assert {(3, "0F1", 7, "1F1"), (3, "tied weight", 7, "1F0"), (7, "1B3", 3, "norm")} < set(found)
    nested = "select distinct a.category, b.name from slice a join slice b on b.parent_id = a.id"
    assert {("compute", "reduce-scatter"), ("optimizer", "all-gather")} < set(trace.query(nested))
    track = "thread.name = 'gradient reductions'"
    reduces = f"select count(distinct pid) as n from {SLICES} where {track}"
    assert trace.query(reduces) == [(8,)]
    for rank in result.record("summary.json")["ranks"]:
        for whole in ("compute", "exposed_comm", "hidden_comm", "idle"):
            assert sum(rank[f"{whole}_parts_ms"].values()) == pytest.approx(rank[f"{whole}_ms"])


def test_slow_links_are_named_and_the_advice_holds(run):
    flags = [*SMALL, "--micro-batches", 8, "--train-iters", 2, "--schedule", "1f1b"]
    flags += ["--link-delay-ms", 80]
    summary = run("train", *flags, ranks=2).ok().record("summary.json")
    assert summary["diagnosis"]["findings"][0]["cause"] == "link"
    for rank in summary["ranks"]:
        assert rank["exposed_comm_ms"] > 0.6 * rank["step_ms"]
    best = summary["diagnosis"]["changes"][0]
    rerun = run("train", *flags, *shlex.split(best["flags"]), ranks=2).ok().record("summary.json")
    assert abs(rerun["step_ms"] - best["step_ms"]) < abs(rerun["step_ms"] - summary["step_ms"])


def test_advice_is_measured_against_the_median_step(run):
    flags = [*SMALL, "--train-iters", 9, "--recompute", "--profile-step-end", 1]
    summary = run("train", *flags).ok().record("summary.json")
    assert summary["diagnosis"]["changes"]
    for change in summary["diagnosis"]["changes"]:
        batches = 2 if change["caveat"] else 1
        assert change["step_ms"] * (1 + change["gain"]) == pytest.approx(
            batches * summary["step_ms"]
        )


def test_bench_advises_what_it_measured_and_predicts_none_of_that(run):
    flags = [*SMALL, "--schedule", "1f1b,fthenb,zb-v", "--train-iters", 1, "--link-delay-ms", 10]
    results = run("bench", *flags, ranks=2).ok().record("bench.json")["results"]
    fastest = min(row["step_ms"] for row in results)
    for row in results:
        changes = row["diagnosis"]["changes"]
        if row["step_ms"] > 1.03 * fastest:
            assert changes[0]["step_ms"] == fastest
            assert "was measured" in row["diagnosis"]["advice"]
        for change in changes:
            names_one = re.search("--schedule (1f1b|fthenb|zb-v)", change["flags"])
            assert change["measured"] or not names_one


def test_ranks_that_share_a_core_are_told_so(run):
    one_core = ["taskset", "-c", min(os.sched_getaffinity(0))]
    result = run("train", *SMALL, "--train-iters", 2, ranks=2, wrapper=one_core).ok()
    assert "2 ranks share 1 core on" in result.out
    findings = result.record("summary.json")["diagnosis"]["findings"]
    assert "link" not in [finding["cause"] for finding in findings]


@pytest.mark.parametrize(
    ("flags", "steps"),
    [
        (["--train-iters", 1], [1]),
        (["--train-iters", 2], [1, 2]),
        (["--train-iters", 9], [3, 4, 5]),
        (["--train-iters", 9, "--profile-step-start", 8], [8, 9]),
        (["--train-iters", 9, "--profile-step-end", 7], [5, 6, 7]),
        (["--train-iters", 9, "--profile-step-start", 0, "--profile-step-end", 1], [1]),
        (["--train-iters", 9, "--profile-step-start", 8, "--exit-interval", 4], [2, 3, 4]),
    ],
)
def test_which_steps_are_traced(run, flags, steps):
    assert traced_steps(run("train", *SMALL, *flags).ok().folder) == steps


@pytest.mark.parametrize(
    ("steps", "start", "end", "message"),
    [(9, 5, 4, "is before"), (9, 10, 12, "last step, 9"), (10**7, 1, 10**7, "too large to open")],
)
def test_steps_that_cannot_be_traced_are_refused(run, steps, start, end, message):
    flags = ["--train-iters", steps, "--profile-step-start", start, "--profile-step-end", end]
    run("train", *SMALL, *flags).refused("--profile-step-", message)


def test_a_resumed_run_keeps_its_scalars_and_a_new_run_moves_all_aside(run, tmp_path):
    out = tmp_path / "out"
    flags = [*SMALL, "--train-iters", 18, "--exit-interval", 6, "--output-dir", out]
    resuming = [*flags, "--save", "saves", "--load", "saves"]
    for more, steps in [
        ([], [3, 4, 5]),
        ([], [9, 10, 11]),
        (["--profile-step-end", 4], [9, 10, 11]),
    ]:
        run("train", *resuming, *more).ok()
        assert traced_steps(out) == steps
    assert [step for step, _ in readers.scalars(out)["breakdown/idle_ms"]] == list(range(1, 19))
    before = {path.name: path.read_bytes() for path in out.iterdir()}
    run("train", *flags).ok()
    assert {path.name: path.read_bytes() for path in (out / "earlier").iterdir()} == before
    assert len(readers.scalars(out)["loss"]) == 6


def test_runs_that_fail_or_are_killed_leave_their_records(run):
    failed = run("train", *SMALL, "--lr", 1e30, "--train-iters", 50)
    assert failed.code != 0
    assert failed.record("summary.json")["last_step"] == len(failed.metrics())
    assert (failed.folder / "report.html").exists()

    folder, words = run.words("train", [*SMALL, "--train-iters", 10**7], "cpu")
    with subprocess.Popen(command_line(words), stdout=subprocess.DEVNULL) as job:
        try:
            wait_for_report(job, folder)
        finally:
            job.kill()
    assert traced_steps(folder) == [3, 4, 5]
    assert len(readers.scalars(folder)["loss"]) >= 4


def test_a_trace_that_cannot_be_written_does_not_stop_training(run, tmp_path):
    (tmp_path / "run1" / "trace.json.partial" / "in the way").mkdir(parents=True)
    result = run("train", *SMALL, "--train-iters", 8, ranks=2)
    assert result.code == 1
    assert result.err.count("eagerpipe: rank 0: cannot write") == 1
    assert result.record("summary.json")["last_step"] == 8
    assert (result.folder / "report.html").exists()


def test_debug_logs_go_by_rank_and_only_when_asked_for(run, tmp_path):
    flags = [*SMALL, "--train-iters", 1, "--schedule", "1f1b"]
    assert run("train", *flags).ok().err == ""
    run("train", *flags, "--v", 1, "--vmodule", "executor=2", "--log-dir", "logs", ranks=2).ok()
    log = (tmp_path / "logs" / "eagerpipe-rank1.INFO").read_text()
    jobs = "1F0 1B0 1F1 1B1 1F2 1B2 1F3 1B3"
    assert f"rank 1, plan: jobs {jobs}" in log
    assert re.findall(r"rank 1 in step 1 enqueued (\d\w+)", log) == jobs.split()
    assert "enqueued the gradient of 1B3 from rank 1 to rank 0" in log
    assert "rank 0, plan" not in log
    assert "saved slot" not in log
    assert "0B1 uses stage 0's saved slot 0" in run("train", *flags, "--v", 2).ok().err


def test_runs_that_overlapped_share_a_timeline(run, perfetto, tmp_path):
    long, words = run.words("train", [*SMALL, "--train-iters", 10**7, "--save", "saves"], "cpu")
    with subprocess.Popen(command_line(words), stdout=subprocess.DEVNULL, cwd=tmp_path) as job:
        try:
            wait_for_report(job, long)
            short = run("train", *SMALL, "--train-iters", 1, ranks=2).ok().folder
        finally:
            job.terminate()
    later = run("train", *SMALL, "--train-iters", 1).ok().folder
    subprocess.run(command_line(["report", long, later]), cwd=tmp_path, check=True)
    assert not (tmp_path / "merged-trace.json").exists()

    subprocess.run(command_line(["report", short, long, later]), cwd=tmp_path, check=True)
    trace = perfetto.load(tmp_path / "merged-trace.json")
    starts = f"select process.name, min(ts) as start from {SLICES} group by pid order by start"
    names = [name.split(" on ")[0] for name, _ in trace.query(starts)]
    assert names[0] == "run1: rank 0"
    assert sorted(names[1:]) == ["run2: rank 0", "run2: rank 1"]
    assert len(arrows(trace)) == 8
