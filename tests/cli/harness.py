"""Runs build/eagerpipe as its users do."""

import json
import os
import shutil
import struct
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[2]
PROGRAM = ROOT / "build" / "eagerpipe"
EMULATED_PROGRAM = ROOT / "build" / "tests" / "eagerpipe-emulated"
HAS_GPU = bool(shutil.which("nvidia-smi")) and "GPU " in subprocess.getoutput("nvidia-smi -L")
# Whether the tests of `--device cuda` take the emulated program.
EMULATES = not HAS_GPU or "EAGERPIPE_TEST_EMULATED" in os.environ
REFERENCES = ROOT / "tests" / "reference"
SCHEDULES = ("fthenb", "1f1b", "eager1f1b", "interleaved", "zb-h1", "zb-h2", "zb-v", "auto")
SMALL = ("--model", "tiny", "--mock-data", "--seq-length", 16, "--micro-batches", 4)
RANK = "${OMPI_COMM_WORLD_RANK:-${PMI_RANK:-0}}"


@dataclass
class Result:
    code: int
    out: str
    err: str
    folder: Path

    def metrics(self):
        lines = (self.folder / "metrics.jsonl").read_text().splitlines()
        return [json.loads(line) for line in lines]

    def column(self, key):
        return [line[key] for line in self.metrics()]

    def curve(self):
        return self.column("loss"), self.column("grad_norm")

    def record(self, name):
        return json.loads((self.folder / name).read_text())

    def ok(self):
        assert self.code == 0, self.out + self.err
        return self

    def refused(self, *fragments):
        """One message, a failure, and no step."""
        assert self.code != 0
        assert self.err.count("eagerpipe: ") == 1, self.err
        for fragment in fragments:
            assert str(fragment) in self.err
        assert not (self.folder / "metrics.jsonl").exists()


def program_for(device):
    return EMULATED_PROGRAM if device == "cuda" and EMULATES else PROGRAM


def command_line(words, ranks=None, wrapper=(), program=PROGRAM):
    """Without `ranks`, there is no mpirun."""
    launcher = [ROOT / "launch" / "ranks", ranks] if ranks else []
    return [str(word) for word in (*launcher, *wrapper, program, *words)]


def on_rank(rank, script):
    """A wrapper under which one rank runs `script` before the program."""
    return ["bash", "-c", f'if [ {RANK} = {rank} ]; then {script}; fi; exec "$@"', "wrapper"]


def execute(line, folder, env=None, timeout=300):
    return subprocess.run(
        [str(word) for word in line],
        capture_output=True,
        text=True,
        errors="replace",
        timeout=timeout,
        cwd=folder,
        env=os.environ | (env or {}),
        check=False,
    )


def output_of(line, folder, env=None, timeout=300):
    """Of a command that must succeed."""
    done = execute(line, folder, env, timeout)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


class Runner:
    """Gives each run a folder of its own, and the CPU unless it asks for another device."""

    def __init__(self, folder):
        self.folder = folder
        self.runs = 0

    def words(self, command, flags, device):
        self.runs += 1
        output = self.folder / f"run{self.runs}"
        return output, [command, "--output-dir", output, "--device", device, *flags]

    def __call__(
        self, command, *flags, ranks=None, device="cpu", wrapper=(), env=None, program=None
    ):
        output, words = self.words(command, flags, device)
        line = command_line(words, ranks, wrapper, program or program_for(device))
        done = execute(line, self.folder, env)
        return Result(done.returncode, done.stdout, done.stderr, output)

    def emulated(self, command, *flags, settings="", env=None, **options):
        """On the emulated GPU, even where there is a real one. docs/testing.md has the settings."""
        env = {"EAGERPIPE_EMULATOR": settings, **(env or {})}
        return self(command, *flags, device="cuda", env=env, program=EMULATED_PROGRAM, **options)


def write_megatron(prefix, tokens, dtype=np.uint16, lengths=None):
    """Without `lengths`, one document."""
    tokens = np.asarray(tokens, dtype)
    Path(f"{prefix}.bin").write_bytes(tokens.tobytes())
    code = {np.uint16: 8, np.int32: 4}[dtype]
    lengths = np.asarray(lengths or [len(tokens)], np.int32)
    offsets = (np.cumsum(lengths, dtype=np.int64) - lengths) * tokens.itemsize
    index = struct.pack("<9sQBQQ", b"MMIDIDX", 1, code, len(lengths), len(lengths) + 1)
    index += lengths.tobytes() + offsets.tobytes() + np.arange(len(lengths) + 1).tobytes()
    Path(f"{prefix}.idx").write_bytes(index)
    return prefix


def read_safetensors(path):
    """By name: (dtype, shape, bytes)."""
    data = Path(path).read_bytes()
    (length,) = struct.unpack_from("<Q", data)
    header, body = json.loads(data[8 : 8 + length]), data[8 + length :]
    header.pop("__metadata__", None)
    return {k: (v["dtype"], v["shape"], body[slice(*v["data_offsets"])]) for k, v in header.items()}


def write_safetensors(path, tensors):
    header, body = {}, b""
    for name, (dtype, shape, data) in tensors.items():
        offsets = [len(body), len(body) + len(data)]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
        body += data
    text = json.dumps(header).encode()
    Path(path).write_bytes(struct.pack("<Q", len(text)) + text + body)


def reference_run(name, folder):
    """What transformers got, and the flags that repeat its run."""
    expected = json.loads((REFERENCES / name / "expected.json").read_text())
    stream = [*np.ravel(expected["inputs"]), max(0, expected["targets"][-1][-1][-1])]  # or masked
    flags = [
        *("--model", REFERENCES / name, "--data-path", write_megatron(folder / name, stream)),
        *("--shuffle=false", "--lr-decay-style=constant", "--precision=fp32"),
        *("--train-iters", len(expected["loss"])),
    ]
    for key in ("seq_length", "micro_batch_size", "micro_batches", "lr"):
        flags += [f"--{key}", expected[key]]
    if expected.get("aux_loss_coeff"):
        flags += ["--moe-aux-loss-coeff", expected["aux_loss_coeff"]]
    return expected, flags
