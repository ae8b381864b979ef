"""What the benchmarks take from the tests' helpers."""

import functools
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from valkey_server import ValkeyServer

__all__ = ["ValkeyServer", "start_tvms_pool"]


@functools.cache
def start_tvms_pool() -> None:
    """Afterwards kvffi uses TVM's threads, as it does under a model."""
    import tvm_cache

    tvm_cache.start_tvms_pool()
