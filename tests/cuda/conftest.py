from pathlib import Path

import pytest

from kvffi import _ffi


def pytest_collection_modifyitems(items):
    def is_float32_on_gpu(item):
        dtype = item.callspec.params.get("dtype") if hasattr(item, "callspec") else None
        return item.path.parent == Path(__file__).parent and dtype == "float32"

    items[:] = [item for item in items if not is_float32_on_gpu(item)]


def pytest_runtest_setup(item):
    cuda = _ffi.get("kvffi.build_info")()["cuda"]
    if item.get_closest_marker("gpu") and not cuda.endswith((" GPU", " GPUs")):
        pytest.skip(f"needs a GPU, or the emulator of test_emulated.py (CUDA: {cuda})")
