"""benchmarks/compare.py, rehearsed on the CPU. Its rates mean nothing here."""

import json
import sys

import pytest
from harness import ROOT, execute

COMPARE = (sys.executable, "-B", ROOT / "benchmarks" / "compare.py", "--output-dir", "out")


def rows_in(folder):
    return [json.loads(line) for line in (folder / "out" / "rows.jsonl").read_text().splitlines()]


@pytest.mark.slow
def test_every_row_runs_and_says_where_its_step_goes(tmp_path):
    done = execute([*COMPARE, "--rehearse"], tmp_path)
    assert done.returncode == 0, done.stderr
    rows = rows_in(tmp_path)
    assert len(rows) == 19
    for row in rows:
        assert sum(row["profile"].values()) == pytest.approx(1, abs=0.01)
        assert ("ratio" in row) == (row["against"] not in ("PyTorch", "the floor"))
        assert (tmp_path / row["records"] / "report.html").exists()


def test_rows_that_fail_or_have_no_time_are_named(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "1-gpt2-bf16").write_text("a file where its records would go")
    done = execute([*COMPARE, "--rehearse", "--only", "gpt2", "lora"], tmp_path)
    assert done.stderr.endswith("add: --only gpt2\n")
    assert ["error" in row for row in rows_in(tmp_path)] == [True, False]
    late = execute([*COMPARE, "--rehearse", "--only", "lora", "--minutes", 0], tmp_path)
    assert late.stderr.endswith("add: --only lora\n")
