"""What the tests of checkpoints and exports share."""

import functools
import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from harness import REFERENCES, Result, command_line, on_rank, read_safetensors, write_megatron

# Ten steps that end inside the warm-up, on a model with tied embeddings.
TRAINING = (
    *("--model", REFERENCES / "tied" / "config.json", "--mock-data", "--seq-length", 8),
    *("--micro-batches", 4, "--train-iters", 10, "--lr", 0.01, "--lr-warmup-iters", 12),
    "--deterministic",
)
IN_PLACE = ("--save", "saved", "--load", "saved", "--output-dir", "records")
UNFINISHED = 75


def corpus(folder, name="tokens", seed=0):
    """Flags for 24 samples of TRAINING's length."""
    tokens = np.random.default_rng(seed).integers(0, 67, 8 * 24 + 1)
    return ("--mock-data=false", "--data-path", write_megatron(folder / name, tokens))


def steps_in(folder):
    return sorted(int(path.name[5:]) for path in folder.glob("step-*[0-9]"))


def checkpoint(folder, step):
    return folder / f"step-{step:08}"


def tensors_in(folder):
    """Of a checkpoint or a Hugging Face folder."""
    files = sorted(folder.glob("*.safetensors"))
    assert files
    return {name: tensor for file in files for name, tensor in read_safetensors(file).items()}


def history(records):
    """The lines of metrics.jsonl without their timings."""
    lines = map(json.loads, (records / "metrics.jsonl").read_text().splitlines())
    return [
        {k: v for k, v in line.items() if k not in ("step_ms", "tokens_per_s")} for line in lines
    ]


def files_in(folder):
    return {
        path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }


def export(folder, *flags, ranks=None):
    line = command_line(["export", *flags], ranks)
    done = subprocess.run(
        line, capture_output=True, text=True, cwd=folder, timeout=300, check=False
    )
    return Result(done.returncode, done.stdout, done.stderr, folder)


@functools.cache
def fault_library():
    folder = tempfile.TemporaryDirectory()
    source = Path(__file__).with_name("faults.c")
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-o", f"{folder.name}/faults.so", source, "-ldl"], check=True
    )
    return folder


def faulty(fault="", *, rank=0, **settings):
    """A wrapper under which one rank runs with faults.c; `at=3` sets its FAULT_AT."""
    words = " ".join(f"FAULT_{key.upper()}='{value}'" for key, value in settings.items())
    preload = f"export LD_PRELOAD={fault_library().name}/faults.so FAULT={fault} {words}"
    return on_rank(rank, preload)
