"""test_kernels.py reuses the CPU's tests of vLLM's functions, except those in float32."""

from pathlib import Path


def pytest_collection_modifyitems(items):
    def is_float32_on_gpu(item):
        dtype = item.callspec.params.get("dtype") if hasattr(item, "callspec") else None
        return item.path.parent == Path(__file__).parent and dtype == "float32"

    items[:] = [item for item in items if not is_float32_on_gpu(item)]
