"""rewrite_cuda.py SOURCE OUTPUT: turns CUDA source into C++ for the emulator, line for line."""

import re
import sys
from pathlib import Path

EMULATOR = "::eagerpipe::emulator"
LAUNCH = re.compile(r"(\w+(?:<[^<>;]*>)?)<<<(.*?)>>>", re.DOTALL)
# clang-format ends a function with the first "}" in column 0, or on its only line.
KERNEL = re.compile(
    r"(?P<head>__global__ void\s+(?:__launch_bounds__\((?P<bounds>[^()]*)\)\s+)?\w+\([^{]*\{)"
    r"(?P<body>[^\n]+|.*?\n)\}$",
    re.DOTALL | re.MULTILINE,
)
SHARED = re.compile(
    r"__shared__ (?P<align>alignas\(\d+\) )?(?P<all>[^;\[]*?(?P<name>\w+)(?:\[[^;]*\])?);"
)


def rewrite(source):
    source = LAUNCH.sub(rf"{EMULATOR}::Configure(\2), \1", source)
    source, kernels = KERNEL.subn(
        rf"\g<head> {EMULATOR}::Launch(__func__, {{\g<bounds>}}, [=] {{\g<body>}}); }}", source
    )
    assert kernels == source.count("__global__"), "a kernel was not recognised"
    return SHARED.sub(
        rf"\g<align>static \g<all>; {EMULATOR}::PoisonOnce<[] {{}}>(\g<name>);", source
    )


if __name__ == "__main__":
    source_path, output_path = map(Path, sys.argv[1:])
    output_path.parent.mkdir(parents=True, exist_ok=True)
    output_path.write_text(f'#line 1 "{source_path}"\n{rewrite(source_path.read_text())}')
