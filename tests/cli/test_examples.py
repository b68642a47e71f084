"""The flag files and the Slurm script of docs/examples, at a small scale."""

import json
import os
import shlex
import signal
import subprocess

import pytest
from harness import (
    PROGRAM,
    REFERENCES,
    ROOT,
    SMALL,
    execute,
    on_rank,
    output_of,
    wait_until,
    write_megatron,
)
from keeping import TRAINING, UNFINISHED, history, steps_in
from test_chat import chats, turns, work  # noqa: F401

EXAMPLES = ROOT / "docs" / "examples"
PRETRAIN, CONTINUE, CHAT, LORA = (
    EXAMPLES / f"{name}.flags"
    for name in ("pretrain-1b", "continue-qwen2.5-7b", "chat-llama-3.1-8b", "lora-llama-3.1-70b")
)
EXTEND = EXAMPLES / "extend-qwen3-8b.flags"
SMALLER = ("--seq-length", 32, "--micro-batch-size", 1, "--global-batch-size", 4, "--lr", 0.01)
SHORTER = ("--train-iters", 6, "--lr-warmup-iters", 2, "--split", "9,1", "--eval-iters", 1)


@pytest.mark.parametrize(
    ("flags", "ranks"), [(PRETRAIN, 8), (CONTINUE, 16), (CHAT, 4), (EXTEND, 8)]
)
def test_a_flag_file_fits_80_gb_cards(tmp_path, flags, ranks):
    line = [PROGRAM, "plan", "--flagfile", flags, "--ranks", ranks, "--gpu", "a100-80", "--json"]
    fullest = max(rank["memory_bytes"] for rank in json.loads(output_of(line, tmp_path))["ranks"])
    assert 0 < fullest < 72e9


@pytest.mark.parametrize(("model", "ranks"), [([], 8), (["--model", "llama-3.1-8b"], 1)])
def test_lora_fits_24_gb_cards(tmp_path, model, ranks):
    line = [PROGRAM, "plan", "--flagfile", LORA, *model, "--ranks", ranks, "--gpu", "rtx4090"]
    planned = json.loads(output_of([*line, "--json"], tmp_path))
    assert 15e9 < max(rank["memory_bytes"] for rank in planned["ranks"]) < 22 * 2**30


def test_plan_says_that_lora_would_fit(tmp_path):
    done = execute([PROGRAM, "plan", "--model=qwen2.5-7b", "--ranks=4", "--gpu=rtx4090"], tmp_path)
    assert done.returncode != 0
    assert "would fit with --lora-rank 16" in done.stdout + done.stderr


def check_learns_saves_and_exports(result, folder):
    losses = result.ok().column("loss")
    assert losses[-1] < losses[0] - 0.3
    assert "val_loss" in result.metrics()[-1]
    (saved,) = (folder / "checkpoints").iterdir()
    assert steps_in(saved) == [len(losses)]
    assert (folder / "exports" / saved.name / "model.safetensors").exists()


def write_corpora(folder, *names):
    (folder / "data").mkdir()
    for name in names:
        write_megatron(folder / "data" / name, [1, 2, 3, 4, 5] * 400)


def test_pretraining(run, tmp_path):
    write_corpora(tmp_path, "corpus")
    small = ["--model", "tiny", "--data-parallel-size", 2, *SMALLER, *SHORTER]
    check_learns_saves_and_exports(run("train", "--flagfile", PRETRAIN, *small, ranks=4), tmp_path)


def test_pretraining_experts(run, tmp_path):
    write_corpora(tmp_path, "corpus")
    small = ["--model", REFERENCES / "qwen3-moe" / "config.json", *SMALLER, *SHORTER]
    flags = EXAMPLES / "pretrain-qwen3-30b-a3b.flags"
    check_learns_saves_and_exports(run("train", "--flagfile", flags, *small, ranks=2), tmp_path)


def test_continued_pretraining(run, tmp_path):
    write_corpora(tmp_path, "domain", "general")
    (tmp_path / "Qwen2.5-7B").symlink_to(REFERENCES / "qwen2")
    small = ["--data-parallel-size", 2, *SMALLER, *SHORTER]
    result = run("train", "--flagfile", CONTINUE, *small, ranks=4)
    check_learns_saves_and_exports(result, tmp_path)
    assert "pretrained weights" in result.out


def test_extending_the_context(run, tmp_path):
    write_corpora(tmp_path, "long")
    (tmp_path / "Qwen3-8B").symlink_to(REFERENCES / "qwen3")
    check_learns_saves_and_exports(
        run("train", "--flagfile", EXTEND, *SMALLER, *SHORTER, ranks=2), tmp_path
    )
    config = json.loads((tmp_path / "exports" / "qwen3-8b-128k" / "config.json").read_text())
    assert (config["rope_scaling"]["factor"], config["max_position_embeddings"]) == (4, 131072)


def test_chat_fine_tuning(run, tmp_path, work):  # noqa: F811
    work.prefix = tmp_path / "data" / "chat"
    work.documents(chats(*[turns("hi", "hello")] * 20))
    run("train", *SMALL, "--train-iters", 0, "--export", "Llama-3.1-8B").ok()
    result = run("train", "--flagfile", CHAT, *SMALLER, "--split", "9,1", ranks=4)
    check_learns_saves_and_exports(result, tmp_path)


@pytest.mark.parametrize(
    ("flags", "base", "shape"),
    [
        (LORA, "Llama-3.1-70B", []),
        (EXAMPLES / "lora-qwen3-30b-a3b.flags", "Qwen3-30B-A3B", ["--model", "experts.json"]),
    ],
)
def test_lora_fine_tuning(run, tmp_path, work, flags, base, shape):  # noqa: F811
    work.prefix = tmp_path / "data" / "chat"
    work.documents(chats(*[turns("hi", "hello")] * 40))
    config = json.loads((REFERENCES / "qwen3-moe" / "config.json").read_text())
    (tmp_path / "experts.json").write_text(json.dumps(config | {"vocab_size": 256}))
    run("train", *SMALL, *shape, "--train-iters", 0, "--export", base).ok()
    result = run("train", "--flagfile", flags, *SMALLER, "--split", "9,1", ranks=2).ok()
    assert result.metrics()[-1]["val_loss"] < result.metrics()[0]["initial_val_loss"] - 0.1
    assert (tmp_path / "exports" / flags.stem / "adapter_model.safetensors").exists()


@pytest.mark.parametrize("flags", [CONTINUE, CHAT])
def test_fine_tuning_without_the_models_folder_is_refused(run, flags):
    run("train", "--flagfile", flags, "--data-parallel-size", 1).refused("--finetune needs weights")


class StandInSlurm:
    """srun starts two ranks here, and scontrol notes what it was asked."""

    def __init__(self, folder):
        self.folder = folder
        ranks = [ROOT / "launch" / "ranks", 2, *on_rank(1, "echo $$ > rank")]
        start = shlex.join(map(str, ranks))
        scripts = {
            "srun": f'while [[ $1 == --* ]]; do shift; done\nexec {start} "$@"',
            "scontrol": 'echo "$@" >> asked',
        }
        for name, script in scripts.items():
            (folder / name).write_text(f"#!/usr/bin/env bash\n{script}\n")
            (folder / name).chmod(0o755)

    def start(self, *flags):
        line = [EXAMPLES / "train.sbatch", "my steps", *TRAINING, "--device", "cpu", *flags]
        path = f"{self.folder}:{os.environ['PATH']}"
        env = os.environ | {"PATH": path, "EAGERPIPE": str(PROGRAM), "SLURM_JOB_ID": "42"}
        return subprocess.Popen([*map(str, line), "--output-dir=records"], cwd=self.folder, env=env)

    def interrupt(self, number, also_the_script):
        with self.start("--train-iters", 10**6) as job:
            wait_until(lambda: (self.folder / "records" / "metrics.jsonl").exists())
            if also_the_script:
                job.send_signal(number)
            os.kill(int((self.folder / "rank").read_text()), number)
        return job.returncode


@pytest.mark.usefixtures("no_grace_period")
def test_the_slurm_script_saves_on_its_signal_requeues_and_goes_on(tmp_path):
    slurm = StandInSlurm(tmp_path)
    assert slurm.interrupt(signal.SIGUSR1, also_the_script=False) == UNFINISHED
    (step,) = steps_in(tmp_path / "my steps")
    assert slurm.start("--train-iters", step + 1).wait() == 0
    assert steps_in(tmp_path / "my steps") == [step, step + 1]
    assert len(history(tmp_path / "records")) == step + 1
    assert slurm.start("--no-such-flag").wait() == 1
    assert (tmp_path / "asked").read_text() == "requeue 42\n"


def test_a_slurm_job_starts_from_another_runs_checkpoint_once(run, tmp_path):
    run("train", *TRAINING, "--save", "old").ok()
    tuned = run("train", *TRAINING, "--load", "old", "--finetune").ok()
    for _ in range(2):
        job = StandInSlurm(tmp_path).start("--finetune", "--load", "old", "--exit-interval", 5)
        assert job.wait() == 0
    assert history(tmp_path / "records") == history(tuned.folder)


@pytest.mark.usefixtures("no_grace_period")
def test_a_cancelled_slurm_job_is_not_requeued(tmp_path):
    assert StandInSlurm(tmp_path).interrupt(signal.SIGTERM, also_the_script=True) == UNFINISHED
    assert steps_in(tmp_path / "my steps")
    assert not (tmp_path / "asked").exists()
