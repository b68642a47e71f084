"""Runs what needs a real GPU, one part at a time, and ends with a table for a bug report."""

import argparse
import collections
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from check_skips import outcomes
from pack import pack
from parts import PARTS

ROOT = Path(__file__).resolve().parents[2]


def output_of(*words):
    """Empty if the program is missing or fails."""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        options = {"text": True, "cwd": ROOT, "stderr": subprocess.DEVNULL, "timeout": 30}
        return subprocess.check_output(words, **options).strip()
    return ""


def commit():
    if (ROOT / "COMMIT").exists():
        return (ROOT / "COMMIT").read_text().strip()
    return output_of("git", "describe", "--always", "--dirty", "--exclude", "*") or "unknown"


def gpus():
    query = "--query-gpu=name,memory.total,driver_version"
    counts = collections.Counter(
        output_of("nvidia-smi", query, "--format=csv,noheader").splitlines()
    )
    return "; ".join(f"{count} x {gpu}" for gpu, count in counts.items())


def end_group(process):
    """Launchers pass SIGTERM on to their ranks and stop MPS, so the next part has the GPU alone."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGTERM)
        for _ in range(100):
            process.poll()
            os.killpg(process.pid, 0)
            time.sleep(0.1)
        os.killpg(process.pid, signal.SIGKILL)


def run(part, folder, arguments):
    """Gives whether it passed, and the result in words."""
    log, results = folder / f"{part.name}.log", folder / f"{part.name}.xml"
    results.unlink(missing_ok=True)
    limit = part.limit_s * arguments.time_factor
    with log.open("w") as file:
        try:
            options = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file, "cwd": ROOT}
            command = part.command(results, arguments.emulated)
            process = subprocess.Popen(command, start_new_session=True, **options)
        except OSError as error:
            return False, f"FAILED to start: {error}"
        try:
            code = process.wait(limit)
        except subprocess.TimeoutExpired:
            return False, f"FAILED: no end in {limit:g} s"
        finally:
            end_group(process)
    tests = dict(outcomes(results)) if results.exists() else {}
    failed = [name.split(".", 1)[1] for name, outcome in tests.items() if outcome == "failed"]
    if failed:
        return False, f"FAILED {len(failed)} of {len(tests)}: {', '.join(failed[:3])}"
    if code != 0:
        last_line = ["", *log.read_text(errors="replace").strip().splitlines()][-1]
        return False, f"FAILED with code {code}: {last_line[:200]}"
    counts = collections.Counter(tests.values())
    words = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
    if part.script or counts["passed"]:
        return True, words or "passed"
    return arguments.emulated, f"NOT RUN: {words or 'it has no tests'}"


def table(rows):
    lines = [
        " | ".join(["", *(cell.replace("|", "\\|") for cell in row), ""]).strip() for row in rows
    ]
    return "\n".join([lines[0], "|" + "---|" * len(rows[0]), *lines[1:]])


def parse_arguments():
    listed = (f"  {part.name:13} {part.about}{' (extra)' * part.extra}" for part in PARTS)
    parser = argparse.ArgumentParser(
        "tests/on-gpu",
        description=__doc__,
        epilog="parts, in their order:\n" + "\n".join(listed),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help="default: all but the extra ones")
    parser.add_argument("--logs", type=Path, help="a folder for the parts' logs and the table")
    parser.add_argument("--time-factor", type=float, default=1, help="multiplies every time limit")
    parser.add_argument("--emulated", action="store_true", help="rehearse on the emulated GPU")
    parser.add_argument(
        "--pack", type=Path, metavar="DIR", help="run nothing; make a folder to take to the GPU"
    )
    parser.add_argument("--with-numpy", action="store_true", help="pack NumPy too, for this Python")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - {part.name for part in PARTS}:
        parser.error(f"no part is called {', '.join(sorted(unknown))}; --help lists them")
    if arguments.pack and arguments.pack.exists():
        parser.error(f"{arguments.pack} exists; give --pack a new folder")
    if not (arguments.pack or arguments.emulated or gpus()):
        parser.error("nvidia-smi shows no GPU. Use --pack DIR to run elsewhere, or --emulated")
    return arguments


def main():
    arguments = parse_arguments()
    if arguments.pack:
        pack(ROOT, arguments.pack, commit(), arguments.emulated, arguments.with_numpy)
        print(f"On the GPU's machine, run {arguments.pack / 'tests' / 'on-gpu'}")
        return 0
    if arguments.emulated:
        os.environ["EAGERPIPE_TEST_EMULATED"] = "1"
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    folder = (arguments.logs or Path(tempfile.mkdtemp(prefix="eagerpipe-on-gpu-"))).resolve()
    folder.mkdir(parents=True, exist_ok=True)

    chosen = [p for p in PARTS if (p.name in arguments.parts if arguments.parts else not p.extra)]
    rows = {part.name: [part.name, "NOT RUN: interrupted", ""] for part in chosen}
    passed = 0
    with contextlib.suppress(KeyboardInterrupt):
        for part in chosen:
            print(f"{part.name}: {part.about}", flush=True)
            start = time.monotonic()
            is_good, result = run(part, folder, arguments)
            passed += is_good
            rows[part.name][1:] = result, f"{time.monotonic() - start:.0f}"
            print(f"  {result}", flush=True)

    versions = output_of(str(ROOT / "build" / "eagerpipe"), "--version").splitlines()
    facts = [
        ["Commit", commit()],
        ["GPUs", "none: emulated on the CPU" if arguments.emulated else gpus()],
        ["Build", "; ".join(versions) or "build/eagerpipe does not start"],
    ]
    report = f"{table(facts)}\n\n{table([['Part', 'Result', 'Seconds'], *rows.values()])}\n"
    (folder / "report.md").write_text(report)
    print(f"\nLogs are in {folder}\n\n{report}", end="")
    return 0 if passed == len(chosen) else 1


sys.exit(main())
