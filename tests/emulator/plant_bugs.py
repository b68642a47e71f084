"""Plants one bug at a time in a kernel, and shows which of the emulator's tests catch it.

It edits the kernels' rewritten copies and one file of the checkout, and puts each back. Run it
alone, after launch/test.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
REWRITTEN = ROOT / "build" / "tests" / "emulator" / "rewritten"
PARITY = "OpParity.Bf16*Gpu:Fp8Parity*Gpu:Summaries.Ratios*Gpu"
TINY = "*AtTinySizes*Gpu:Fp8Parity*Gpu"
# A check is a program, its tests, and the emulator's settings.
TWIN = {
    "the twin": ("emulated_test", PARITY, ""),
    "the twin in reverse": ("emulated_test", PARITY, "reverse"),
}
ADDRESS = {"AddressSanitizer or UBSan": ("emulated_asan_test", PARITY, "")}
THREAD = {"ThreadSanitizer": ("emulated_tsan_test", TINY, "")}
ARENA = {"AddressSanitizer on a whole run": ("emulated_asan_test", "Fp8Training.Gradients*Gpu", "")}
ROWS = {"70,000 rows": ("emulated_test", "EmulatorTest.EveryOperationLaunches*", "")}

BUGS = [
    (
        "a read one past the end",
        ADDRESS,
        "kernels/cuda/parameters.cu",
        "Pack sum = Load(to + at, available);",
        "Pack sum = Load(to + at, available + 1);",
    ),
    (
        "a misaligned vector load",
        ADDRESS,
        "kernels/cuda/common/pack.cuh",
        "% alignof(StoredPack<T>) == 0",
        "% 2 == 0",
    ),
    (
        "a wrong shuffle width",
        TWIN,
        "kernels/cuda/common/head_lanes.cuh",
        "__shfl_xor_sync(mask, sum, distance)",
        "__shfl_xor_sync(mask, sum, distance, 16)",
    ),
    (
        "shared memory not zeroed",
        TWIN,
        "kernels/cuda/summary.cu",
        "if (threadIdx.x < kSummaryBins) bins[threadIdx.x] = 0;",
        "",
    ),
    (
        "a wrong FP8 stride",
        TWIN,
        "kernels/cuda/quantize.cuh",
        "* out.column_stride",
        "* out.plain.rows",
    ),
    (
        "no barrier after a block's sum",
        TWIN | THREAD,
        "kernels/cuda/common/reduce.cuh",
        "  __syncthreads();\n",
        "",
    ),
    (
        "no barrier before the transpose",
        TWIN | THREAD,
        "kernels/cuda/quantize.cuh",
        "  __syncthreads();\n",
        "",
    ),
    (
        "no barrier after zeroing bins",
        TWIN | THREAD,
        "kernels/cuda/summary.cu",
        "  __syncthreads();\n",
        "",
    ),
    (
        "no barrier in a sum of rows",
        TWIN | THREAD,
        "kernels/cuda/row_sums.cu",
        "    __syncthreads();\n",
        "",
    ),
    (
        "no barrier after reading a logit",
        TWIN | THREAD,
        "kernels/cuda/cross_entropy.cu",
        "      __syncthreads();\n",
        "",
    ),
    (
        "++ for atomicAdd",
        TWIN | THREAD,
        "kernels/cuda/summary.cu",
        "atomicAdd(&bins[BinOf(value)], 1)",
        "++bins[BinOf(value)]",
    ),
    (
        "rows in grid.y",
        ROWS,
        "kernels/cuda/norm.cu",
        "Configure(static_cast<unsigned>(y.rows),",
        "Configure(dim3(1, static_cast<unsigned>(y.rows)),",
    ),
    (
        "a tensor that is too small for its use",
        ARENA,
        "models/layers/head.cc",
        "context_.own_tokens(), 2);",
        "context_.own_tokens() - 1, 2);",
    ),
]


def catches(program, tests, settings):
    subprocess.run(
        ["cmake", "--build", "build", "--target", program], check=True, capture_output=True
    )
    env = os.environ | {"EAGERPIPE_EMULATOR": settings, "TSAN_OPTIONS": "halt_on_error=1"}
    env |= {"OMP_THREAD_LIMIT": "1", "OPENBLAS_NUM_THREADS": "1"}
    line = ["setarch", "-R", f"build/tests/{program}", f"--gtest_filter={tests}"]
    return subprocess.run(line, env=env, capture_output=True, check=False).returncode != 0


def main():
    os.chdir(ROOT)
    for name, check in (TWIN | ADDRESS | THREAD | ARENA | ROWS).items():
        assert not catches(*check), f"{name} fails with no bug planted"
    missed = 0
    for bug, checks, name, right, wrong in BUGS:
        path = REWRITTEN / re.sub(r"\.cu$", ".cc", name) if ".cu" in name else Path(name)
        source = path.read_text()
        assert source.count(right) == 1, f"{name} no longer has `{right}` once"
        try:
            path.write_text(source.replace(right, wrong))
            caught_by = [name for name, check in checks.items() if catches(*check)]
        finally:
            path.write_text(source)
        print(f"{bug}: {', '.join(caught_by) or 'MISSED'}", flush=True)
        missed += not caught_by
    return missed


if __name__ == "__main__":
    sys.exit(main())
