"""check_skips.py FOLDER: fails if a test in its JUnit files was skipped for a reason not listed."""

import collections
import sys
from pathlib import Path
from xml.etree import ElementTree

# What a machine for CI may lack. Anything that can be installed is not among them.
ALLOWED = (
    "needs a real GPU",
    "needs a machine without a GPU",
    "needs more free memory",
    "namespaces cannot be made here",
    "the processor has no protection keys",
)


def outcomes(file):
    """Each test's name, and "passed", "failed" or "skipped: REASON"."""
    for case in ElementTree.parse(file).iter("testcase"):
        name = f"{case.get('classname')}.{case.get('name')}"
        skipped = case.find("skipped")
        if case.find("failure") is not None or case.find("error") is not None:
            yield name, "failed"
        elif skipped is not None:
            # GoogleTest's message starts with a line for the place.
            yield name, "skipped: " + skipped.get("message").strip().splitlines()[-1]
        else:
            yield name, "skipped: it is disabled" if case.get("status") == "notrun" else "passed"


def main(folder):
    skips = collections.defaultdict(list)
    files = sorted(Path(folder).glob("*.xml"))
    for name, outcome in (pair for file in files for pair in outcomes(file)):
        if outcome.startswith("skipped: "):
            skips[outcome.removeprefix("skipped: ")].append(name)
    refused = [reason for reason in skips if not reason.startswith(ALLOWED)]
    for reason, names in skips.items():
        print(f"{len(names)} skipped: {reason}")
        if reason in refused:
            print(*(f"  not allowed: {name}" for name in names), sep="\n")
    return 1 if refused or not files else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
