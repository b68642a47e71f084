"""What runs on a GPU, with the least evidence first."""

import sys
from dataclasses import dataclass


@dataclass
class Part:
    name: str
    about: str
    limit_s: int  # about twice what it is predicted to take on an H100
    gtest: tuple = ()  # a suite's program, and a filter
    pytest: tuple = ()
    script: tuple = ()
    extra: bool = False  # runs only when it is named

    def command(self, results, emulated):
        """`results` is a JUnit file for it to write."""
        if self.gtest:
            program = "emulated" if emulated else self.gtest[0]
            options = [f"--gtest_output=xml:{results}", f"--gtest_filter={self.gtest[1]}"]
            return [f"build/tests/{program}_test", *options]
        if self.pytest:
            options = ["-v", "-m", "gpu or real_gpu", "-p", "no:cacheprovider"]
            tests = [f"tests/cli/{test}" for test in self.pytest]
            return [sys.executable, "-B", "-m", "pytest", *options, "--junitxml", results, *tests]
        return list(self.script)


GRID = "test_grid.py::test_gradients_on_a_grid_of_gpus_match_one_rank"
MONITOR = ("records/test_monitor.py", "records/test_monitor_values.py")
LARGE = "*PastTwoBillion*Gpu:*PastTheLimit*Gpu"
QUICK_RUNS = (
    "Transformers.Fp32*Gpu:Transformers.Bf16*Gpu:Transformers.Lora*Gpu:Tunings.LoraInBf16*Gpu:"
    "Fp8Training.Gradients*Gpu:Overflow*Gpu:Experts*Gpu:Slices*Gpu:"
    "Transformers.SlicesMatchWith*Gpu"
)

PARTS = [
    Part(
        "attention",
        "cuDNN's and CUTLASS's paths pass their start-up test",
        40,
        gtest=("kernels", "VendorPaths*Gpu"),
    ),
    Part(
        "kernels",
        "every operation against the CPU",
        90,
        gtest=("kernels", "*Parity*Gpu:Sliced*Gpu:ClosedForm*Gpu:Summaries*Gpu-*PastTheLimit*"),
    ),
    Part(
        "llama-1b",
        "four ranks learn text over NCCL",
        80,
        pytest=("test_train.py::test_llama_1b_learns_text_over_nccl",),
    ),
    Part("grid", "2 x 2 x 2 ranks over NCCL against one", 60, pytest=(f"{GRID}[sizes2-nccl]",)),
    Part(
        "check",
        "`eagerpipe check` on two ranks",
        90,
        pytest=("test_check.py::test_an_even_number_of_ranks_also_tries_the_collectives",),
    ),
    Part("monitor", "a planted NaN is traced", 50, pytest=MONITOR[:1]),
    Part(
        "training",
        "whole runs against transformers and PEFT; FP8",
        80,
        gtest=("runtime", QUICK_RUNS),
    ),
    Part(
        "large",
        "tensors past 2^31 elements and 65,535 rows",
        120,
        gtest=("kernels", LARGE),
        extra=True,
    ),
    Part(
        "all-training",
        "every whole run inside one process",
        900,
        gtest=("runtime", "*Gpu"),
        extra=True,
    ),
    Part(
        "all-commands",
        "every command-line test but the trace's",
        1800,
        extra=True,
        pytest=(
            "test_train.py",
            "test_grid.py",
            "test_check.py",
            "test_faults.py",
            "test_planner.py",
            "saving/test_checkpoints.py",
            "test_evaluation.py",
            "saving/test_export.py",
            "saving/test_lora.py",
            *MONITOR,
        ),
    ),
    Part(
        "trace",
        "the GPU's clock in the trace; needs a checkout",
        120,
        pytest=("records/test_profile.py",),
        extra=True,
    ),
    *(
        Part(
            tool,
            f"compute-sanitizer's {tool}",
            3600,
            script=("tests/sanitize-gpu", tool),
            extra=True,
        )
        for tool in ("memcheck", "racecheck")
    ),
]
