import functools
import shutil
import subprocess

import pytest
from harness import Runner


@functools.cache
def has_gpu():
    if not shutil.which("nvidia-smi"):
        return False
    return b"GPU " in subprocess.run(["nvidia-smi", "-L"], capture_output=True, check=False).stdout


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs an NVIDIA GPU")
    config.addinivalue_line("markers", "no_gpu: needs a machine without one")


def pytest_runtest_setup(item):
    if item.get_closest_marker("no_gpu" if has_gpu() else "gpu"):
        pytest.skip("there is a GPU" if has_gpu() else "there is no GPU")


@pytest.fixture
def run(tmp_path):
    return Runner(tmp_path)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def no_grace_period(monkeypatch):
    """After any exit code but 0, Open MPI otherwise waits two seconds for ranks that have ended."""
    monkeypatch.setenv("OMPI_MCA_odls_base_sigkill_timeout", "0")
