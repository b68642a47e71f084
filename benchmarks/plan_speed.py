"""How long `--schedule auto` searches, and the step that it predicts.

With several programs, as in plan_speed.py build/eagerpipe old/eagerpipe, it compares them.
"""

import argparse
import json
import resource
import subprocess

from launching import PROGRAM, print_header, print_row

CASES = (  # the model, ranks, micro-batches and tokens in a sample
    ("llama-1b", 4, 16, 2048),
    ("llama-3.1-8b", 8, 64, 8192),
    ("llama-2-13b", 16, 128, 4096),
    ("llama-3-70b", 32, 128, 2048),
    ("llama-3-70b", 64, 512, 2048),
)


def search(program: str, model: str, ranks: int, micro_batches: int, seq: int) -> list[str]:
    flags = f"--model {model} --ranks {ranks} --micro-batches {micro_batches} --seq-length {seq}"
    before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime
    out = subprocess.check_output([program, "plan", "--schedule", "auto", "--json", *flags.split()])
    seconds = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime - before
    return [f"{seconds:.2f}", f"{json.loads(out)['step_ms']:.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("programs", nargs="*", default=[str(PROGRAM)])
    programs = parser.parse_args().programs
    titles = ["User CPU s", "Predicted step ms"] * len(programs)
    print_header("Model", "Ranks", "Micro-batches", "Tokens", *titles)
    for case in CASES:
        print_row(*case, *(cell for program in programs for cell in search(program, *case)))


if __name__ == "__main__":
    main()
