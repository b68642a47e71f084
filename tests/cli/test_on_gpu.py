"""tests/on-gpu and tests/check_skips.py."""

import os
import sys

import pytest
from harness import ROOT, execute, output_of

ON_GPU = ROOT / "tests" / "on-gpu"


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("on-gpu")
    output_of([ON_GPU, "--pack", "packed", "--emulated", "--with-numpy"], folder)
    return folder / "packed"


def run_packed(packed, *words, env=None):
    """With the Python that the tests' own was made from, which has none of their packages."""
    path = {"PATH": f"{sys.base_prefix}/bin:{os.environ['PATH']}"}
    return execute([packed / "tests" / "on-gpu", "--emulated", *words], "/", path | (env or {}))


@pytest.mark.emulator
@pytest.mark.slow
def test_a_packed_folder_runs_chosen_parts_in_order_and_goes_on_past_a_failure(packed, tmp_path):
    env = {"EAGERPIPE_EMULATOR": "only-ragged,wrong-dq"}
    done = run_packed(packed, "monitor", "attention", "--logs", tmp_path, env=env)
    assert done.returncode == 1
    report = (tmp_path / "report.md").read_text()
    assert done.stdout.endswith(report)
    assert f"| Commit | {(packed / 'COMMIT').read_text().strip()} |" in report
    assert "| GPUs | none: emulated on the CPU |" in report
    assert report.index("| attention | FAILED 1 of 2") < report.index("| monitor | 4 passed |")
    assert "queries' gradient" in (tmp_path / "attention.log").read_text()


@pytest.mark.emulator
def test_a_part_is_ended_at_its_limit(packed, tmp_path):
    done = run_packed(packed, "training", "--time-factor", 0.005, "--logs", tmp_path)
    assert done.returncode == 1
    assert "| training | FAILED: no end in 0.4 s |" in done.stdout


@pytest.mark.no_gpu
def test_without_a_gpu_nothing_passes_for_a_gpu_run(tmp_path):
    done = execute([ON_GPU], tmp_path)
    assert done.returncode == 2
    assert "shows no GPU" in done.stderr


@pytest.mark.parametrize(("reason", "code"), [("needs a real GPU", 0), ("there is no Chromium", 1)])
def test_a_skip_needs_a_listed_reason(tmp_path, reason, code):
    (tmp_path / "test_it.py").write_text(f"import pytest\ndef test_it(): pytest.skip({reason!r})")
    output_of([sys.executable, "-m", "pytest", "--junitxml", "results/it.xml"], tmp_path)
    done = execute([sys.executable, ROOT / "tests" / "check_skips.py", "results"], tmp_path)
    assert (done.returncode, reason in done.stdout) == (code, True)
