"""Runs that are asked to stop."""

import contextlib
import os
import re
import shlex
import signal
import subprocess
import time
from pathlib import Path

import pytest
from harness import command_line, on_rank, wait_until
from keeping import IN_PLACE, TRAINING, UNFINISHED, history, steps_in

pytestmark = pytest.mark.usefixtures("no_grace_period")

ENDLESS = (*TRAINING, *IN_PLACE, "--train-iters", 10**6)


@contextlib.contextmanager
def training(folder, ranks):
    """Yields the job once it is under way. Files hold the ids of its last rank and of mpirun."""
    note = on_rank((ranks or 1) - 1, "echo $$ > rank; echo $PPID > mpirun")
    line = command_line(["train", "--device", "cpu", *ENDLESS], ranks, note)
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    line = [
        "env",
        "--default-signal=INT,HUP",
        *line,
    ]  # a shell's background jobs inherit it ignored
    with subprocess.Popen(line, cwd=folder, start_new_session=True, **pipes) as job:
        try:
            while not (folder / "records" / "metrics.jsonl").exists():
                assert job.poll() is None
                time.sleep(0.02)
            yield job
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)


@pytest.mark.parametrize(
    ("target", "name", "ranks"),
    [
        ("rank", "SIGTERM", 3),
        ("rank", "SIGUSR1", 2),
        ("rank", "SIGINT", None),
        ("rank", "SIGHUP", None),
        ("mpirun", "SIGUSR1", 2),
        ("script", "SIGTERM", 2),
        ("group", "SIGTERM", 2),
        ("group", "SIGUSR1", 2),
        ("group", "SIGINT", 2),
    ],
)
@pytest.mark.slow
def test_a_signal_saves_the_last_step_on_all_ranks(run, tmp_path, target, name, ranks):
    with training(tmp_path, ranks) as job:
        ids = {"script": job.pid, "group": -job.pid}
        os.kill(ids.get(target) or int((tmp_path / target).read_text()), signal.Signals[name])
        errors = job.communicate(timeout=120)[1]
    assert job.returncode == UNFINISHED, errors
    (step,) = map(int, re.findall(r"eagerpipe: stopped after step (\d+) of 1000000 by SIG", errors))
    assert steps_in(tmp_path / "saved") == [step] == [len(history(tmp_path / "records"))]
    assert (
        f"Resumed after step {step} " in run("train", *ENDLESS, "--train-iters", step + 1).ok().out
    )


@pytest.mark.parametrize("ranks", [None, 2])
def test_ctrl_c_saves_though_it_also_ends_the_reader_of_the_output(tmp_path, ranks):
    line = shlex.join(command_line(["train", "--device", "cpu", *ENDLESS], ranks))
    script = f'trap : INT; {line} 2>&1 | tee log; exit "${{PIPESTATUS[0]}}"'
    shell = ["env", "--default-signal=INT,PIPE", "bash", "-c", script]
    with subprocess.Popen(
        shell, cwd=tmp_path, start_new_session=True, stdout=subprocess.DEVNULL
    ) as job:
        wait_until((tmp_path / "records" / "metrics.jsonl").exists)
        os.killpg(job.pid, signal.SIGINT)
        assert job.wait(timeout=120) == UNFINISHED
    assert steps_in(tmp_path / "saved") == [len(history(tmp_path / "records"))]


@pytest.mark.slow
def test_sigterm_to_mpirun_saves_within_its_grace_period(tmp_path, monkeypatch):
    monkeypatch.setenv("OMPI_MCA_odls_base_sigkill_timeout", "2")
    with training(tmp_path, 2) as job:
        os.kill(int((tmp_path / "mpirun").read_text()), signal.SIGTERM)
        job.communicate(timeout=120)
    assert steps_in(tmp_path / "saved") == [len(history(tmp_path / "records"))]


def test_a_live_run_keeps_its_folder_and_ends_with_its_script(run, tmp_path):
    with training(tmp_path, 2):
        second = run("train", *TRAINING, *IN_PLACE[:4], "--timeout-s", 0.2)
        second.refused("another run is saving to saved")
        for command in ("train", "bench"):
            second = run(command, *TRAINING, *IN_PLACE[4:], "--timeout-s", 0.2)
            second.refused("another run is writing to records")
    run("train", *TRAINING, *IN_PLACE).ok()  # it waits for the killed run's lock
    status = Path("/proc", (tmp_path / "mpirun").read_text().strip(), "status")
    assert not status.exists() or "zombie" in status.read_text()


def test_a_time_limit_saves_and_says_unfinished(run, tmp_path):
    flags = [
        *TRAINING,
        *IN_PLACE,
        "--exit-duration-in-mins",
        0,
        "--train-iters",
        2,
        "--export",
        "hf",
    ]
    first = run("train", *flags, ranks=2)
    assert first.code == UNFINISHED
    assert first.err.count("stopped after step 1 of 2 by --exit-duration-in-mins") == 1
    assert not (tmp_path / "hf" / "config.json").exists()
    run("train", *flags).ok()
    assert steps_in(tmp_path / "saved") == [1, 2]
    assert (tmp_path / "hf" / "config.json").exists()
