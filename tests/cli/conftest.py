import sys
from pathlib import Path

import pytest
from harness import EMULATED_PROGRAM, EMULATES, HAS_GPU, Runner

# Tests in other folders use the tokenising tests' fixtures, and may be collected without them.
sys.path.append(str(Path(__file__).with_name("data")))

MARKERS = {
    "gpu": "runs on a GPU, which is emulated where there is none",
    "real_gpu": "needs a real GPU",
    "emulator": "needs the emulated GPU",
    "slow": "is left to tests/slow",
    "slow_if_emulated": "is slow on the emulated GPU alone",
    "no_gpu": "needs a machine without a GPU",
}


def pytest_configure(config):
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if EMULATES and all(map(item.get_closest_marker, ("gpu", "slow_if_emulated"))):
            item.add_marker("slow")


def pytest_runtest_setup(item):
    marks = {mark.name for mark in item.iter_markers()}
    if "real_gpu" in marks and EMULATES:
        pytest.skip(MARKERS["real_gpu"])
    if "no_gpu" in marks and HAS_GPU:
        pytest.skip(MARKERS["no_gpu"])
    if ("emulator" in marks or ("gpu" in marks and EMULATES)) and not EMULATED_PROGRAM.exists():
        pytest.skip("the emulated GPU is not built; it needs the CUDA toolkit")


@pytest.fixture
def run(tmp_path):
    return Runner(tmp_path)


ON_A_GPU = pytest.param("cuda", marks=pytest.mark.gpu, id="emulated" if EMULATES else "cuda")


@pytest.fixture(params=["cpu", ON_A_GPU])
def device(request):
    return request.param


@pytest.fixture
def no_grace_period(monkeypatch):
    """After any exit code but 0, Open MPI otherwise waits two seconds for ranks that have ended."""
    monkeypatch.setenv("OMPI_MCA_odls_base_sigkill_timeout", "0")
