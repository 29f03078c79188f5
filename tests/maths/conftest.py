import pytest

import tinygrad_de as td


@pytest.fixture(params=["eager", "jit"])
def run(request):
    """A decorator that leaves a function as it is, and then one that compiles it."""
    return td.jit if request.param == "jit" else lambda function: function
