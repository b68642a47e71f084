"""Flags, flag files, help, and `plan`."""

import json
import shlex
import subprocess

import pytest
from harness import SMALL, command_line, output_of


def plan(run, *flags):
    return json.loads(run("plan", "--json", *flags, device="auto").ok().out)


@pytest.mark.parametrize(
    ("schedule", "latency", "makespan", "live"),
    [
        ("FThenB", 0, 33, [8, 8, 8, 8]),
        ("1F1B", 0, 33, [4, 3, 2, 1]),
        ("1f1b", 0.5, 41, [4, 3, 2, 1]),
        ("eager1f1b", 0.5, 36, [7, 5, 3, 1]),
    ],
)
def test_plan_gives_the_closed_forms(run, schedule, latency, makespan, live):
    flags = ["--ranks", 4, "--micro-batches", 8, "--schedule", schedule]
    result = plan(run, *flags, "--costs", f"1,1,1,{latency}")
    assert result["makespan"] == makespan
    assert result["bubble"] == pytest.approx(1 - 24 / makespan)
    assert [rank["peak_live_micro_batches"] for rank in result["ranks"]] == live
    assert result["ranks"][0]["jobs"][:2] == ["0F0", "0F1"]


def test_plan_says_whether_a_model_fits(run):
    flags = ["--model", "llama-3-70b", "--micro-batches", 64, "--schedule", "1f1b"]
    assert plan(run, *flags, "--ranks", 32)["fits"]
    run("plan", *flags, "--ranks", 8, device="auto").refused("one h100 has room for")


@pytest.mark.parametrize(
    "text",
    [
        "--ranks=3\n--micro-batches=5\n--costs=1,2,3,4\n--send-recv-overlap=false\n",
        "\ufeff# mine\r\n\r\n  --Ranks 3  # three\r\n--micro_batches\t5\r\n--costs '1, 2, 3, 4'\r\n"
        "--send_recv_overlap False",
        '--ranks 3 --micro-batches 5 \\\r--costs="1,2,3,4" \\\r--send-recv-overlap no\r',
    ],
)
def test_flag_files_as_people_save_them(run, tmp_path, text):
    (tmp_path / "flags").write_bytes(text.encode())
    flags = ["--ranks=3", "--micro-batches=5", "--costs=1,2,3,4", "--send-recv-overlap=false"]
    assert plan(run, "--flagfile", "flags") == plan(run, *flags) != plan(run, *flags[:3])


@pytest.mark.parametrize(
    "word",
    [
        "~/ck",
        "$HOME/ck",
        '"${HOME}s/a b"',
        "'~'/ck",
        r"\~",
        "a~",
        r"a\ b",
        "'$HOME'",
        r'"a\$b\c"',
        "a$",
    ],
)
def test_a_path_in_a_flag_file_and_in_advice_is_as_a_shell_reads_it(run, tmp_path, word):
    env = {"HOME": str(tmp_path / "home")}
    meant = output_of(["bash", "-c", f"printf %s {word}"], tmp_path, env)
    (tmp_path / "flags").write_text(f"--save {word} \\\n")
    out = run("train", *SMALL, "--flagfile", "flags", "--exit-interval", 1, env=env).ok().out
    assert (tmp_path / meant / "step-00000001").exists()
    assert shlex.split(out.split("continue with")[1]) == ["--load", meant]


def test_a_home_folder_after_an_equals_sign(run, tmp_path):
    (tmp_path / "flags").write_text("--export=~/hf")
    flags = ["--save=~/ck", "--flagfile", "flags", "--train-iters", 0]
    run("train", *SMALL, *flags, env={"HOME": str(tmp_path / "home")}).ok()
    assert sorted(path.name for path in (tmp_path / "home").iterdir()) == ["ck", "hf"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"--lr 1\n--sed 2\n", "flags:2: unknown flag --sed; the nearest is --seed"),
        (b"--flagfile flags", "include itself"),
        ("--lr 1".encode("utf-16"), "save it as UTF-8"),
        (b"--model 'a", "quote is not closed"),
        (b"--save $NO_SUCH_VARIABLE/ck", "flags:1: $NO_SUCH_VARIABLE is not set"),
        (b"--save ck-$(date)", "no more of a shell"),
        (b"--save ${NAME:-ck}", "no more of a shell"),
    ],
)
def test_bad_flag_files(run, tmp_path, content, message):
    (tmp_path / "flags").write_bytes(content)
    run("train", "--flagfile", "flags").refused(message)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--micro-batchs", 2], "the nearest is --micro-batches"),
        (["--lr"], "--lr needs a value"),
        (["--lr", "nan"], "--lr 'nan': expected a number"),
        (["--lr", "0,001"], "--lr '0,001': expected a number"),
        (["--seq-length", 0], "from 1 to 1048576"),
        (["--seq-length", "1.5"], "whole number"),
        (["--recompute", "maybe"], "true or false"),
        (["--precision", "fp16"], "one of fp32, bf16, fp8"),
        (["--precision", "fp8", "--seq-length", 9], "micro-batch (9) to be a multiple of 16"),
        (["--schedule", "gpipe"], "fthenb, 1f1b, eager1f1b"),
        (["--layer-split", 5], "adds up to 5 blocks, but the model has 4"),
        (["--global-batch-size", 7, "--micro-batch-size", 2], "not a multiple"),
        (["--global-batch-size", 8], "--micro-batches is 4"),
        (["--micro-batch-size", 10**6], "limit of 4194304 tokens"),
        (["--epochs", 1], "no epochs"),
        (["--min-lr", 1], "above --lr"),
        (["--lr-warmup-iters", 1, "--lr-warmup-fraction", 0.1], "not both"),
        (["--link", "nccl"], "needs GPUs"),
        (["--data-path", "x"], "not both"),
        (["--mock-data=false"], "nothing to train on"),
        (["--model", "llama-9000"], "llama-1b"),
        (["--output-dir", "/proc/none"], "cannot write /proc/none"),
    ],
)
def test_a_bad_flag_gets_one_message(run, flags, message):
    run("train", *SMALL, *flags).refused(message)


@pytest.mark.parametrize("flags", [["--bogus"], ["--layer-split", "2,2"]])
def test_under_mpirun_too(run, flags):
    run("train", *SMALL, *flags, ranks=4).refused(flags[0])


@pytest.mark.parametrize("costs", ["1,1,1", "1,1,1,-1", "1,1,1,nan", "x,1,1,1", "1,1,1,1,1"])
def test_bad_costs(run, costs):
    run("plan", "--ranks", 2, "--costs", costs).refused("F,I,W,LATENCY")


def test_help_fits_the_command():
    train, planning = (
        subprocess.check_output(command_line([name, "--help"]), text=True)
        for name in ("train", "plan")
    )
    assert "AdamW\n  --lr " in train
    assert "(default: 0.95)" in train
    assert "--ranks" in planning
    assert "--ranks" not in train
