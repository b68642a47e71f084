"""check_without_unity.py BUILD_FOLDER: checks that each of the product's C++ files compiles alone.

A unity build hides a missing #include behind the files before it. This runs each joined file with
its unit's own command, and generates no code. tests/lint reads every .cu file alone.
"""

import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

TESTS = Path(__file__).resolve().parent


def joined_files(build):
    """Each file inside a unity source, with that source's compile command."""
    for unit in json.loads((build / "compile_commands.json").read_text()):
        source = Path(unit["file"])
        if source.parent.name != "Unity":
            continue
        for name in re.findall(r'^#include "(.+)"', source.read_text(), re.MULTILINE):
            if not Path(name).resolve().is_relative_to(TESTS):
                yield name, unit


def compiles_alone(name, unit):
    words = shlex.split(unit["command"])
    command = [*words[: words.index("-o")], "-fsyntax-only", "-O0", "-w", name]
    return subprocess.run(command, cwd=unit["directory"], check=False).returncode == 0


def main():
    files = list(joined_files(Path(sys.argv[1])))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(lambda file: compiles_alone(*file), files))
    failed = [name for (name, _), passed in zip(files, results, strict=True) if not passed]
    if failed:
        sys.exit("These compile only in a unity build:\n  " + "\n  ".join(failed))
    print(f"{len(files)} files compile alone.")


if __name__ == "__main__":
    main()
