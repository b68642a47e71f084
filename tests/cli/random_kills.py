"""Kills a run again and again at random moments, and compares its end with an unbroken run's."""

import argparse
import collections
import contextlib
import os
import random
import re
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from harness import SCHEDULES, Runner, command_line, write_megatron
from keeping import IN_PLACE, TRAINING, checkpoint, history, steps_in, tensors_in

NOTE_PID = ["bash", "-c", 'echo $$ >> pids; exec "$@"', "wrapper"]


def wait_until(job, condition):
    while not condition():
        assert job.poll() is None, "the run ended by itself"
        time.sleep(0.002)


def start_and_kill(folder, flags, chance):
    """One life of the run, under a layout of its own. Returns what it printed."""
    ranks, pids, output = chance.randint(1, 4), folder / "pids", folder / "output"
    pids.write_text("")
    layout = ["--schedule", chance.choice(SCHEDULES), "--save-interval", chance.randint(1, 4)]
    words = ["train", "--device", "cpu", *flags, *IN_PLACE, *layout, "--train-iters", 10**6]
    line = command_line(words, ranks if ranks > 1 else None, NOTE_PID)
    # Open MPI otherwise waits two seconds before it ends the other ranks.
    env = os.environ | {"OMPI_MCA_odls_base_sigkill_timeout": "0"}
    moment = chance.choice(["Model ", "Records go to", "Records go to", "Saved step"])
    with (
        output.open("w") as file,
        subprocess.Popen(line, cwd=folder, stdout=file, stderr=file, env=env) as job,
    ):
        wait_until(job, lambda: moment in output.read_text())
        time.sleep(chance.uniform(0, 0.05))
        victims = pids.read_text().split()
        for victim in chance.sample(victims, chance.choice([1, ranks])):
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(victim), signal.SIGKILL)
    return output.read_text()


def kill_repeatedly(folder, kills, chance):
    tokens = write_megatron(folder / "tokens", np.random.default_rng(0).integers(0, 67, 2000))
    flags = [*TRAINING, "--mock-data=false", "--data-path", tokens, "--precision", "bf16"]
    flags += ["--lr-warmup-iters", 50, "--lr-decay-iters", 2000]
    saved, newest, counts = folder / "saved", 0, collections.Counter()
    for _ in range(kills):
        printed = start_and_kill(folder, flags, chance)
        assert "damaged" not in printed, printed
        if "Records go to" in printed:
            assert (
                f"Resumed after step {newest} " if newest else "no checkpoint yet"
            ) in printed, printed
        promised = max([newest, *map(int, re.findall(r"Saved step (\d+) ", printed))])
        newest = max(steps_in(saved), default=0)
        assert newest >= promised, printed
        counts["before the first step"] += " loss " not in printed
        counts["leaving an incomplete checkpoint"] += any(saved.glob("*.partial"))

    run, last = Runner(folder), ["--train-iters", newest + 3]
    run("train", *flags, *last, *IN_PLACE).ok()
    unbroken = run("train", *flags, *last, "--save", "unbroken").ok()
    assert history(folder / "records") == history(unbroken.folder)
    ours, theirs = (
        tensors_in(checkpoint(folder / name, last[1])) for name in ("saved", "unbroken")
    )
    assert ours == theirs
    print(
        f"{kills} kills, {dict(counts)}: the state and all {last[1]} steps equal the unbroken run's"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0, help="of the layouts, victims and delays")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        kill_repeatedly(Path(scratch), arguments.kills, random.Random(arguments.seed))
