"""`plan`'s answer, what would fit, and the default schedule."""

import json
import re
import shlex

import numpy as np
import pytest
from harness import PROGRAM, SMALL, write_megatron

LLAMA_70B = ("--model", "llama-3-70b", "--seq-length", 8192, "--global-batch-size", 128)


def plan(run, *flags, device="auto"):
    return json.loads(run("plan", "--json", *flags, device=device).ok().out)


def command_in(out):
    """The number of ranks, and train's flags."""
    (line,) = re.findall("^mpirun .*", out, re.MULTILINE)
    _, _, ranks, program, command, *flags = shlex.split(line)
    assert (program, command) == (str(PROGRAM), "train")
    return int(ranks), flags


def arenas(summary):
    return [rank["peak_memory_bytes"] for rank in summary["ranks"]]


def planned_arenas(planned):
    return [rank["memory_bytes"] for rank in planned["ranks"]]


@pytest.mark.slow
def test_the_best_command_comes_first_on_one_screen(run):
    out = run("plan", *LLAMA_70B, "--ranks", 64, "--train-iters", 1000, device="auto").ok().out
    assert out.splitlines()[2].startswith("mpirun -np 64 ")
    assert len(out.splitlines()) <= 22
    assert "Runners-up" in out
    _, flags = command_in(out)
    again = plan(run, *flags, "--ranks", 64)
    assert again["tokens_per_s"] > 64_000
    assert f"{again['tokens_per_s'] / 64:,.0f} tokens/s a GPU, MFU " in out
    assert f"{max(planned_arenas(again)) / 2**30:.2f} GiB on the fullest rank" in out
    seconds = round(again["step_ms"])  # of 1,000 steps
    assert f"{seconds // 3600}h{seconds // 60 % 60:02}m for 1,000 steps" in out
    # 6 FLOPs a parameter and token, and attention's.
    flops = 6 * 69.5e9 + 6 * 80 * 8192 * 8192
    assert again["best"]["mfu"] == pytest.approx(again["tokens_per_s"] * flops / 64 / 989e12, 1e-3)


def test_the_command_runs_as_pasted_for_as_long_as_it_says(run, tmp_path):
    data = write_megatron(tmp_path / "it's $mine", np.arange(16 * 12 + 1) % 256)
    (tmp_path / "flags").write_text("--ranks 2 --shuffle=false --lr 0.001")
    flags = ["--model", "tiny", "--data-path", data, "--seq-length", 16, "--global-batch-size", 4]
    result = run("plan", *flags, "--flagfile", "flags").ok()
    assert "for 3 steps and 192 tokens" in result.out
    ranks, pasted = command_in(result.out)
    run("train", *pasted, ranks=ranks).ok()
    summary = result.record("summary.json")  # the command keeps plan's --output-dir
    assert summary["last_step"] == 3
    assert (summary["settings"]["lr"], summary["settings"]["shuffle"]) == (0.001, False)
    assert (
        max(arenas(summary))
        == plan(run, *flags, "--ranks", 2, device="cpu")["best"]["memory_bytes"]
    )


def test_a_given_grid_has_its_details_and_1f1b_where_memory_makes_it_faster(run):
    flags = [*LLAMA_70B, "--ranks", 64, "--data-parallel-size", 2, "--tensor-parallel-size", 4]
    default, lean, eager = (
        plan(run, *flags, *named) for named in ([], ["--schedule=1f1b"], ["--schedule=eager1f1b"])
    )
    assert default["schedule"] == "1f1b"
    assert default["tokens_per_s"] == lean["tokens_per_s"] > 1.3 * eager["tokens_per_s"]
    out = run("plan", *flags, device="auto").ok().out
    assert out.splitlines()[2].startswith("mpirun -np 64 ")
    for words in ("Memory would skew the split", "activations", ". idle", "It assumes:"):
        assert words in out


def test_train_takes_plans_default_schedule_and_says_why(run):
    flags = [*SMALL, "--seq-length", 256, "--train-iters", 1, "--layer-split", "2,2"]
    roomy = plan(run, *flags, "--ranks", 2, device="cpu")
    assert roomy["schedule"] == "eager1f1b"
    flags += ["--memory-limit-gib", (planned_arenas(roomy)[0] - 1024) / 2**30]
    result = run("train", *flags, ranks=2).ok()
    assert "Schedule  1f1b" in result.out
    assert "eager1f1b, does not fit" in result.out
    summary = result.record("summary.json")
    assert summary["settings"]["schedule"] == "1f1b"
    assert arenas(summary) == planned_arenas(plan(run, *flags, "--ranks", 2, device="cpu"))


def test_with_no_fit_each_way_out_fits(run):
    flags = ["--model", "qwen2.5-7b", "--gpu", "a100-40", "--ranks", 4, "--seq-length", 131072]
    result = run("plan", *flags, device="auto")
    result.refused("not enough memory", "one a100-40 has room for")
    ways = result.err.split("It would fit with ")[1].rstrip(".\n").split(", or with ")
    assert ways[0].startswith("--lora-rank 16")
    assert "ranks" in ways[1]
    assert "--seq-length" in ways[-1]
    for way in ways:
        words = re.sub(r"(\d+) ranks( at)?", r"--ranks \1", way).replace(" and ", " ").split()
        assert plan(run, *flags, *words)["fits"], way


def test_more_ranks_are_advised_with_their_grid(run):
    flags = ["--model=llama-3.1-8b", "--gpu=rtx4090", "--lora-rank=16", "--seq-length=65536"]
    advice = "4 ranks at --pipeline-model-parallel-size 1 --tensor-model-parallel-size 4"
    run("plan", *flags, "--ranks", 1, device="auto").refused(advice)


def test_fp8_is_not_planned_for_a_gpu_without_it(run):
    flags = ["--model=tiny", "--ranks=2", "--gpu=a100-80", "--precision=fp8"]
    run("plan", *flags, device="auto").refused("the a100-80 has no FP8")


def test_it_takes_the_flag_file_of_a_run(run):
    trained = run("train", *SMALL, "--train-iters", 1).ok()
    run("plan", "--flagfile", trained.folder / "run.flags", "--ranks", 2).ok()


def write_chat(prefix):
    write_megatron(prefix, np.arange(400) % 256, lengths=[10] * 40)
    prefix.with_suffix(".mask").write_bytes(bytes([0, 1] * 200))
    record = {"format_version": 1, "model": "mine", "vocabulary_size": 256, "vocabulary_hash": ""}
    record |= {"tokens": 400, "documents": 40, "chat": True}
    prefix.with_suffix(".meta.json").write_text(json.dumps(record))


@pytest.mark.parametrize(
    "data",
    [
        ["--data-path", "text", "--reset-attention-mask", "--split", "3,1"],
        ["--data-path", "text", "--valid-data-path", "chat"],
        ["--data-path", "chat"],
    ],
)
@pytest.mark.slow
def test_the_arena_is_trains_whatever_the_data(run, tmp_path, device, data):
    write_megatron(tmp_path / "text", np.arange(4000) % 256, lengths=[100] * 40)
    write_chat(tmp_path / "chat")
    flags = ["--model", "tiny", "--seq-length", 128, "--micro-batches", 2, "--train-iters", 1]
    summary = run("train", *flags, *data, ranks=2, device=device).ok().record("summary.json")
    flags += ["--ranks", 2, "--share-gpu", summary["settings"]["share_gpu"]]
    assert arenas(summary) == planned_arenas(plan(run, *flags, *data, device=device))


def test_separate_documents_take_a_gpus_memory_with_or_without_the_data(run, tmp_path):
    write_chat(tmp_path / "chat")
    flags = ["--model", "llama-1b", "--ranks", 2, "--schedule", "1f1b", "--json"]
    chat, masked, plain = (
        run("plan", *flags, "--data-path", *data, device="auto").ok()
        for data in (["chat"], ["elsewhere", "--reset-attention-mask"], ["elsewhere"])
    )
    assert chat.err == ""
    assert "without the data" in plain.err
    chat, masked, plain = (planned_arenas(json.loads(one.out)) for one in (chat, masked, plain))
    assert chat == masked > plain
