import numpy as np
import pytest

import kvffi
from kvffi import _ffi
from valkey_server import PROGRAM, ValkeyServer

BUILD = dict(_ffi.get("kvffi.build_info")())


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not BUILD["cuda"].endswith((" GPU", " GPUs")):
        pytest.skip("needs a GPU; tests/cuda/test_emulated.py runs it on the emulator")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Runs the test on each backend."""
    return request.param


@pytest.fixture(params=BUILD["usable_isas"].split())
def isa(request):
    """Runs the test on each instruction set that this machine has."""
    _ffi.get("kvffi._choose_isa")(request.param)
    yield request.param
    _ffi.get("kvffi._choose_isa")(BUILD["isa"])


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def valkey_server():
    """A real, empty server on loopback, which the test may pause or kill."""
    pytest.importorskip("valkey")
    if PROGRAM is None:
        pytest.skip("neither valkey-server nor redis-server is installed")
    with ValkeyServer() as server:
        yield server


@pytest.fixture(params=["folder", "valkey"])
def store_location(request, tmp_path):
    """Runs the test on each kind of store: a path or a URL for `kvffi.open_store`."""
    if request.param == "folder":
        return str(tmp_path / "store")
    return request.getfixturevalue("valkey_server").url


@pytest.fixture(params=["memory", "folder", "valkey"])
def any_store(request, tmp_path):
    """As `store`, for a test that stays in one process."""
    if request.param == "valkey":
        location = request.getfixturevalue("valkey_server").url
    else:
        location = "memory://" if request.param == "memory" else tmp_path / "store"
    with kvffi.open_store(location) as opened:
        yield opened


@pytest.fixture
def store(store_location):
    with kvffi.open_store(store_location) as opened:
        yield opened
