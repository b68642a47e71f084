"""A folder that runs tests/on-gpu on a machine with no compiler or network."""

import importlib.metadata
import re
import shutil
import subprocess

# The machine brings CUDA, cuDNN, NCCL, MPI and OpenBLAS.
CARRIED_LIBRARIES = re.compile(r"(lib(?:absl|glog|gflags|unwind|xxhash|lzma)\S*) => (\S+)")
PYTEST = ["pytest", "pluggy", "iniconfig", "packaging", "pygments"]


def copy(source, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, target)


def pack(root, folder, commit, emulated, with_numpy):
    folder.mkdir(parents=True)
    for name in ("launch", "tests"):
        leave_out = shutil.ignore_patterns("*.cc", "*.h", "*.cu*", "__pycache__")
        shutil.copytree(root / name, folder / name, ignore=leave_out)
    for page in (root / "docs").glob("*.md"):  # they are also the text that llama-1b learns
        copy(page, folder / "docs" / page.name)
    (folder / "COMMIT").write_text(commit + "\n")

    tests = (
        ["eagerpipe-emulated", "emulated_test"] if emulated else ["kernels_test", "runtime_test"]
    )
    for program in ["build/eagerpipe", *(f"build/tests/{name}" for name in tests)]:
        copy(root / program, folder / program)
        subprocess.run(["strip", folder / program], check=True)
        libraries = subprocess.check_output(["ldd", root / program], text=True)
        for name, path in CARRIED_LIBRARIES.findall(libraries):
            copy(path, folder / "lib" / name)

    for package in PYTEST + ["numpy"] * with_numpy:
        for file in importlib.metadata.files(package):
            if ".." not in file.parts and "__pycache__" not in file.parts:
                copy(file.locate(), folder / "python" / file)
