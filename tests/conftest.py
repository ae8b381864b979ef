import numpy as np
import pytest

from kvffi import _ffi

BUILD = dict(_ffi.get("kvffi.build_info")())


@pytest.fixture(params=BUILD["usable_isas"].split())
def isa(request):
    """Runs the test on each instruction set that this machine has."""
    _ffi.get("kvffi._choose_isa")(request.param)
    yield request.param
    _ffi.get("kvffi._choose_isa")(BUILD["isa"])


@pytest.fixture
def rng():
    return np.random.default_rng(0)
