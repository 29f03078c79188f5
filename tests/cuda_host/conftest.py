import sys

import pytest

from tests.cuda_host import harness


@pytest.fixture(scope="session")
def nvrtc():
    """Compiles for an H100, with CuPy's options. Being of the session, it imports CuPy before the stand-in is in."""
    import cupy
    from cupy.cuda.compiler import _NVRTCProgram

    def binary_of(module):
        added = ("-ftz=true", "-arch=sm_90", "--device-as-default-execution-space")
        added += ("--Ofast-compile=max",)  # The binary never runs, and optimising it takes most of the time.
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(sys.modules, "cupy", cupy)
            return _NVRTCProgram(module.code, "k.cu", method="cubin").compile(module.options + added)[0]

    return binary_of


@pytest.fixture
def checked(nvrtc, cuda):
    """On the host, kernels are watched for races and stray addresses, and NVRTC must accept every one of them."""
    with harness.session(watched=True) as session:
        yield session
    for module in session.modules:
        assert not module.entries or nvrtc(module)


@pytest.fixture
def on_host(checked, request):
    """As `checked`, for tests that look at the launches, and so make no sense on a GPU."""
    if request.config.getoption("--gpu"):
        pytest.skip("it looks into the host harness")
    return checked
