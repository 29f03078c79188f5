import pytest
from hypothesis import HealthCheck, settings

import tinygrad_de as td
from tests import cupy_stand_in

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
td.set_num_threads(2)  # Whatever OMP_NUM_THREADS says, so that threaded kernels are tested.


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help='run the "cuda" tests on a real GPU, not on the stand-in')


@pytest.fixture(autouse=True)
def _seeded():
    td.manual_seed(0)


@pytest.fixture
def stand_in():
    """The strict stand-in for CuPy, with devices "cuda" and "cuda:1", even under --gpu."""
    with cupy_stand_in.installed() as module:
        yield module


@pytest.fixture
def cuda(request):
    """The device "cuda": a real GPU under --gpu, else the stand-in."""
    if not request.config.getoption("--gpu", default=False):
        request.getfixturevalue("stand_in")
    return "cuda"


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """Each device in turn."""
    return "cpu" if request.param == "cpu" else request.getfixturevalue("cuda")


@pytest.fixture(params=["eager", "jit"])
def run(request):
    """A decorator that leaves a function as it is, and then one that compiles it."""
    return td.jit if request.param == "jit" else lambda function: function
