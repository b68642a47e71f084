"""Ranks that are late, stuck, dead, or started wrongly."""

import os
import re
import shutil
import signal
import subprocess
import time

import pytest
from harness import (
    PROGRAM,
    REFERENCES,
    ROOT,
    SMALL,
    command_line,
    execute,
    on_rank,
    output_of,
    program_for,
)


def signal_rank_two(run, tmp_path, number):
    """Sends the signal once training is under way. Returns mpirun's exit code and errors."""
    folder, words = run.words("train", [*SMALL, "--train-iters", 10**6, "--timeout-s", 3], "cpu")
    line = command_line(words, 4, on_rank(2, f"echo $$ > {tmp_path}/pid"))
    with subprocess.Popen(
        line, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as job:
        try:
            while not (folder / "metrics.jsonl").exists():
                assert job.poll() is None
                time.sleep(0.05)
            os.kill(int((tmp_path / "pid").read_text()), number)
            _, errors = job.communicate(timeout=120)
        finally:
            job.terminate()
    return job.returncode, errors


@pytest.mark.slow
def test_a_stalled_rank_is_named_and_all_exit(run, tmp_path):
    code, errors = signal_rank_two(run, tmp_path, signal.SIGSTOP)
    assert code != 0
    assert re.search(
        r"rank [013] made no progress for 3 s \w+ step \d+, .*waiting for .*rank 2", errors
    )
    for rank in (0, 1, 3):
        assert f"rank {rank} made no progress" in errors


def test_a_dead_rank_ends_the_job(run, tmp_path):
    assert signal_rank_two(run, tmp_path, signal.SIGKILL)[0] != 0


@pytest.mark.slow
def test_a_rank_may_start_later_than_the_timeout(run):
    flags = [*SMALL, "--train-iters", 2, "--timeout-s", 4]
    assert len(run("train", *flags, ranks=3, wrapper=on_rank(1, "sleep 5")).ok().metrics()) == 2


def test_ranks_with_different_flags_are_refused(run):
    result = run("train", *SMALL, ranks=2, wrapper=on_rank(1, 'set -- "$@" --lr 0.5'))
    result.refused("rank 1 has '--lr=0.5'")


def test_ranks_with_different_builds_are_refused_and_a_copy_is_not(run, tmp_path):
    build = re.search(r"Build ID: (\w+)", output_of(["readelf", "--notes", PROGRAM], tmp_path))[1]
    copy = tmp_path / "copy"
    output_of(["strip", "-o", copy, PROGRAM], tmp_path)
    flags = [*SMALL, "--train-iters", 1]
    wrapper = on_rank(1, 'set -- ./copy "${@:2}"')
    run("train", *flags, ranks=2, wrapper=wrapper).ok()
    copy.write_bytes(copy.read_bytes().replace(bytes.fromhex(build), bytes.fromhex(build[::-1])))
    run("train", *flags, ranks=2, wrapper=wrapper).refused("same build", build, build[::-1])


def flip_a_bit_in(name):
    def flip(folder):
        content = bytearray((folder / name).read_bytes())
        content[len(content) // 2] ^= 1
        (folder / name).write_bytes(content)

    return flip


def replace_in(name, old, new):
    return lambda folder: (folder / name).write_text((folder / name).read_text().replace(old, new))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (replace_in("order.csv", ",", ";"), None),
        (replace_in("order.csv", "0B0,0F1", "0F1,0B0"), "schedules in order.csv"),
        (replace_in("model/config.json", 'eps": 0.001', 'eps": 0.002'), "configs"),
        (flip_a_bit_in("model/model.safetensors"), "weights in model/model.safetensors"),
        (flip_a_bit_in("model/large.safetensors"), "weights in model/large.safetensors"),
    ],
    ids=["copies", "schedule", "config", "weights", "large"],
)
@pytest.mark.usefixtures("no_grace_period")
def test_each_host_may_have_its_own_copy_of_the_files_if_equal(run, tmp_path, change, message):
    for folder in (tmp_path, tmp_path / "other"):
        shutil.copytree(REFERENCES / "tied", folder / "model")
        with (folder / "model" / "large.safetensors").open("wb") as file:
            file.truncate(40 << 20)  # enough for two ranks to share the reading
        rows = (f"{stage}F0,{stage}B0,{stage}F1,{stage}B1\n" for stage in range(3))
        (folder / "order.csv").write_text("".join(rows))
    change(tmp_path / "other")
    flags = ["--model", "model", "--schedule", "order.csv", "--mock-data", "--seq-length", 8]
    result = run("train", *flags, "--train-iters", 1, ranks=3, wrapper=on_rank(2, "cd other"))
    if message:
        result.refused(f"ranks 0 and 2 see different {message}")
    else:
        result.ok()


def test_an_error_on_one_rank_ends_all(run, tmp_path):
    (tmp_path / "text").write_text("x" * 100)
    flags = ["--model", "tiny", "--data-path", "text", "--seq-length", 8]
    run("train", *flags, ranks=3, wrapper=on_rank(2, "cd /")).refused("rank 2: cannot read text")


def test_a_launcher_from_another_mpi_is_refused(run):
    result = run("train", *SMALL, ranks=1, wrapper=["env", "PMI_SIZE=4", "OMPI_COMM_WORLD_SIZE=4"])
    result.refused("started 4 ranks, but MPI sees 1", "different MPIs")


def test_a_run_of_overflows_ends_the_job(run):
    result = run("train", *SMALL, "--lr", 1e30, "--train-iters", 50, ranks=2)
    assert result.code != 0
    assert result.err.count("not finite in 5 steps in a row") == 1
    assert result.out.count("all stages skipped the update") == 5
    assert [line.get("skipped") for line in result.metrics()[-6:]] == [None] + [True] * 5


def test_too_little_memory_is_refused_before_step_one(run):
    flags = [*SMALL, "--seq-length", 512, "--micro-batches", 64, "--schedule", "fthenb"]
    result = run("train", *flags, "--memory-limit-gib", 0.1, ranks=2)
    result.refused("stage", "needs", "room for", "--schedule 1f1b", "--recompute")
    run("train", "--model", "llama-3-70b", "--mock-data").refused("not enough memory")


@pytest.mark.no_gpu
def test_without_a_gpu_auto_takes_the_cpu_and_cuda_is_refused(run):
    assert "cpu (" in run("train", *SMALL, "--train-iters", 1, device="auto").ok().out
    run("train", *SMALL, device="cuda", ranks=2, program=PROGRAM).refused("no NVIDIA GPU")


@pytest.mark.gpu
def test_two_ranks_on_one_gpu_need_share_gpu(tmp_path):
    line = [ROOT / "launch" / "share-gpu", 2, program_for("cuda"), "train", *SMALL]
    done = execute(line, tmp_path, env={"CUDA_VISIBLE_DEVICES": "0"})
    assert done.returncode != 0
    assert re.search("ranks 0 and 1 are both on GPU-.*--share-gpu", done.stderr)
