"""Runs that span two hosts, over TCP."""

import re
import subprocess

import pytest
from harness import PROGRAM, RANK, SMALL, Result, execute, wait_until
from hosts import two_hosts
from keeping import IN_PLACE, TRAINING, history, steps_in

pytestmark = pytest.mark.usefixtures("no_grace_period")

GRID = ("--data-parallel-size", 2, "--tensor-parallel-size", 2)


@pytest.fixture
def hosts(tmp_path):
    with two_hosts(tmp_path) as pair:
        yield pair


def train(launcher, folder, *flags):
    line = [*launcher, PROGRAM, "train", "--device", "cpu", "--output-dir", "records", *flags]
    done = execute(line, folder)
    return Result(done.returncode, done.stdout, done.stderr, folder / "records")


@pytest.mark.parametrize(("each", "grid"), [(2, ()), (4, GRID)], ids=["pipeline", "grid"])
@pytest.mark.slow
def test_two_hosts_give_the_result_of_one(hosts, run, tmp_path, each, grid):
    flags = [*SMALL, "--train-iters", 3, "--deterministic", *grid]
    # This deals the ranks out in turn, which would put every tensor-parallel group on both hosts.
    spread = train(hosts.mpirun((each, each), "--map-by", "node"), tmp_path, *flags).ok()
    assert spread.curve() == run("train", *flags, ranks=2 * each).ok().curve()
    placed = [rank["host"] for rank in spread.record("summary.json")["ranks"]]
    assert placed == ["alpha"] * each + ["beta"] * each
    assert "Warning" not in spread.err
    steps, micro_batches, tokens, hidden = 3, 4, 16, 128
    assert hosts.bytes_on_the_wire() > 2 * steps * micro_batches * tokens * hidden * 4


def test_a_tensor_group_on_two_hosts_gets_a_warning(hosts, tmp_path):
    flags = [*SMALL, "--train-iters", 1, "--tensor-parallel-size", 2]
    errors = train(hosts.mpirun((1, 1)), tmp_path, *flags).ok().err
    assert errors.count("ranks 0 on alpha and 1 on beta are in one tensor-parallel group") == 1


@pytest.mark.slow
def test_a_cut_link_ends_every_rank_and_the_run_resumes(hosts, run, tmp_path):
    flags = [*TRAINING, "--lr-decay-iters", 1000]
    saving = [*flags, *IN_PLACE, "--save-interval", 2, "--timeout-s", 4]
    # Nothing from the second host reaches mpirun after the cut, so ranks keep their own messages.
    keep = ["bash", "-c", f'exec "$@" 2>errors-{RANK}', "wrapper"]
    endless = [PROGRAM, "train", "--device", "cpu", *saving, "--train-iters", 10**6]
    line = [str(word) for word in (*hosts.mpirun((2, 2)), *keep, *endless)]
    with subprocess.Popen(line, cwd=tmp_path, stdout=subprocess.DEVNULL) as job:
        try:
            wait_until(lambda: steps_in(tmp_path / "saved") or job.poll() is not None)
            hosts.set_wire("down")
            wait_until(lambda: not hosts.runs(PROGRAM))
            hosts.set_wire("up")  # mpirun itself waits to hear from the second host
            assert job.wait(timeout=120) != 0
        finally:
            job.kill()
    for rank in range(4):
        message = rf"eagerpipe: rank {rank} made no progress for 4 s .*waiting for .*network"
        assert re.search(message, (tmp_path / f"errors-{rank}").read_text())

    saved = steps_in(tmp_path / "saved")[-1]
    steps = ["--train-iters", saved + 4]
    resumed = train(hosts.mpirun((2, 2)), tmp_path, *saving, *steps).ok()
    assert f"Resumed after step {saved} " in resumed.out
    assert history(resumed.folder) == history(run("train", *flags, *steps).ok().folder)
