"""What a run finds out before step 1, on emulated GPUs that are told to misbehave."""

import json
import os
import re

import numpy as np
import pytest
from harness import EMULATED_PROGRAM, SMALL, on_rank, output_of, reference_run, write_megatron
from hosts import skip_unless_it_runs

pytestmark = [pytest.mark.emulator, pytest.mark.usefixtures("no_grace_period")]
ONE_STEP = (*SMALL, "--train-iters", 1)


def mebibytes(text):
    number, unit = text.split()
    return float(number) * (1024 if unit == "GiB" else 1)


def test_the_emulator_defines_all_that_the_program_takes_from_nvidia(tmp_path):
    needed = output_of(["nm", "--dynamic", "--undefined-only", EMULATED_PROGRAM], tmp_path)
    assert "MPI_Init_thread" in needed
    assert re.findall(r" (_*(?:cuda|cublas|cudnn|nccl|nvrtc)\w+)", needed) == []


@pytest.mark.parametrize("fault", ["wrong-forward", "wrong-dk"])
def test_garbage_from_cudnn_is_caught_and_the_loss_is_still_transformers(run, tmp_path, fault):
    expected, flags = reference_run("untied", tmp_path)
    only_rank_1 = on_rank(1, f"export EAGERPIPE_EMULATOR={fault}")
    result = run.emulated("train", *flags, "--precision", "bf16", ranks=2, wrapper=only_rank_1).ok()
    assert "Attention cuDNN; the plain kernel on rank 1\n" in result.out
    assert result.err.count("Warning: cuDNN failed its start-up test") == 1
    losses, norms = result.curve()
    assert losses == pytest.approx(expected["loss"], abs=0.02)
    assert norms[0] == pytest.approx(expected["grad_norm"][0], rel=0.01)
    ranks = result.record("summary.json")["ranks"]
    assert [rank["attention"] for rank in ranks] == ["cuDNN", "the plain kernel"]


def test_a_long_run_without_cudnn_is_refused_unless_it_is_allowed(run):
    flags = [*SMALL, "--seq-length", 1024, "--micro-batches", 1, "--train-iters", 0]
    run.emulated("train", *flags, settings="no-cudnn", ranks=2).refused(
        "40 times slower",
        "--allow-slow-attention",
        "cuDNN is not offered: the emulator",
    )


def test_wide_heads_off_hopper_can_be_evaluated_and_plan_warns_of_training(run, tmp_path):
    config = {"model_type": "llama", "vocab_size": 32, "hidden_size": 8, "intermediate_size": 8}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 1, "head_dim": 256}
    (tmp_path / "config.json").write_text(json.dumps(config))
    data = ["--data-path", write_megatron(tmp_path / "tokens", [1, 2, 3] * 11)]
    flags = ["--model", "config.json", *data, "--seq-length", 16, "--micro-batches", 1]
    for command, path in (("train", "the plain kernel"), ("eval", "cuDNN")):
        result = run.emulated(command, *flags, settings="not-hopper").ok()
        assert f"Attention {path}\n" in result.out
    for gpu, warns in (("rtx4090", True), ("h100", False)):
        planned = run("plan", *flags, "--ranks", 1, "--gpu", gpu, device="cuda").ok()
        assert ("cuDNN cannot train heads" in planned.err) == warns


def test_the_flag_allows_it(run, tmp_path):
    """A head size of 4 is one that cuDNN does not take. Short documents keep the run quick."""
    config = {"model_type": "llama", "vocab_size": 32, "hidden_size": 4, "intermediate_size": 4}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 1}
    (tmp_path / "config.json").write_text(json.dumps(config))
    flags = ["--model", "config.json", "--mock-data", "--seq-length", 1024, "--micro-batches", 1]
    run.emulated("train", *flags, "--train-iters", 1).refused("multiple of 8")
    result = run.emulated("train", *flags, "--train-iters", 1, "--allow-slow-attention").ok()
    assert "Attention the plain kernel\n" in result.out


@pytest.mark.parametrize(
    ("settings", "path"),
    [
        ("", "cuDNN with ragged documents"),
        ("only-ragged,wrong-forward", "cuDNN with a document mask"),
        ("no-ragged,cudnn-mib=40", "cuDNN with a document mask"),
    ],
)
@pytest.mark.slow
def test_packed_documents_match_the_cpu_on_every_path(run, tmp_path, settings, path):
    """The first micro-batch has more documents than a ragged plan has entries. With 40 MiB, cuDNN
    asks for more workspace than the formula gives."""
    lengths = [2] * 50 + [140, 17, 200, 56]
    tokens = np.random.default_rng(0).integers(0, 256, sum(lengths))
    data = write_megatron(tmp_path / "documents", tokens, lengths=lengths)
    flags = ["--model", "tiny", "--data-path", data, "--seq-length", 256, "--micro-batches", 2]
    flags += ["--train-iters", 1, "--reset-attention-mask"]
    result = run.emulated("train", *flags, settings=settings, ranks=2).ok()
    assert f"Attention {path}\n" in result.out
    expected = run("train", *flags, "--precision", "bf16").ok().curve()
    unpacked = run("train", *flags[:-1], "--precision", "bf16").ok().curve()
    assert np.ravel(result.curve()) == pytest.approx(np.ravel(expected), rel=2e-3)
    assert unpacked[1] != pytest.approx(expected[1], rel=2e-2)


@pytest.mark.parametrize(
    ("flags", "memory", "nccl"),
    [([], 1024, 120), (["--data-parallel-size", 2, "--model", "smollm2-135m"], 2900, 300)],
)
def test_the_arena_is_sized_after_nccl_has_taken_its_memory(run, flags, memory, nccl):
    """Each of a rank's two links takes `nccl` MiB on first use, and so does each of a group's two
    algorithms. One would leave room for the arena and the libraries' 768 MiB, and both do not."""
    line = ["train", *SMALL, "--train-iters", 0, *flags]
    result = run.emulated(*line, settings=f"memory-mib={memory},nccl-mib={nccl}", ranks=2)
    result.refused("not enough memory")
    needs, room = re.search("needs (.*?), but .* has room for (.*?B)", result.err).groups()
    assert mebibytes(room) == pytest.approx(memory - 768 - 2 * nccl, abs=6)
    assert mebibytes(room) + nccl > mebibytes(needs)


def test_hardware_queues_are_asked_for_and_too_few_are_named(run):
    assert "CONNECTIONS" not in run.emulated("train", *ONE_STEP, ranks=3).ok().err
    result = run.emulated("train", *ONE_STEP, ranks=3, env={"CUDA_DEVICE_MAX_CONNECTIONS": "8"})
    assert "CUDA_DEVICE_MAX_CONNECTIONS is 8 on rank 0, but the run has up to 13" in result.ok().err


def test_a_rank_bound_to_one_core_is_named(run):
    bound = on_rank(1, f"taskset -cp {min(os.sched_getaffinity(0))} $$ >/dev/null")
    result = run.emulated("train", *ONE_STEP, ranks=2, wrapper=bound).ok()
    assert re.search(r"rank \d is bound to \d of the \d+ CPUs.*--cpus-per-task", result.err)
    assert "bound" not in run("train", *ONE_STEP, ranks=2, wrapper=bound).ok().err


def test_nccls_failure_on_an_old_driver_names_the_setting(run):
    for driver, is_named in ((12080, True), (13000, False)):
        settings = f"nccl-system-error,driver={driver}"
        result = run.emulated("train", *ONE_STEP, settings=settings, ranks=2)
        assert "unhandled system error" in result.err
        assert ("NCCL_CUMEM_HOST_ENABLE=0" in result.err) == is_named


def test_nccls_failure_in_a_container_names_shared_memory(run):
    mount = 'mount -t tmpfs -o size=64m none /dev/shm && exec "$@"'
    small = ["unshare", "--mount", "sh", "-c", mount, "sh"]
    skip_unless_it_runs(*small, "true")
    env = {"OMPI_MCA_btl": "self,tcp", "OMPI_MCA_btl_tcp_if_include": "lo"}
    result = run.emulated(
        "train", *ONE_STEP, settings="nccl-system-error", ranks=2, wrapper=small, env=env
    )
    assert re.search("/dev/shm has only 64 MiB free.*--shm-size", result.err)


@pytest.mark.parametrize("link", ["nccl", "copy"])
def test_ranks_that_share_a_gpu_match_one_rank(run, link):
    """NCCL then takes them for separate hosts, and buffers whole messages."""
    flags = [*SMALL, "--train-iters", 2, "--deterministic"]
    shared = ["--share-gpu", "--link", link, "--v", 1]
    result = run.emulated("train", *flags, *shared, ranks=3, env={"CUDA_VISIBLE_DEVICES": "5"}).ok()
    assert result.curve() == run.emulated("train", *flags).ok().curve()
    assert (" buffers whole messages" in result.err) == (link == "nccl")


@pytest.mark.slow
def test_check_finds_that_cudnn_is_unusable(run):
    result = run.emulated("check", settings="wrong-dq").ok()
    assert "packed  within 2%; attention by the plain kernel" in result.out
    assert "cuDNN with ragged documents failed its start-up test" in result.err
