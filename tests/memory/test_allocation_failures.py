"""A failed allocation raises MemoryError, and leaves the cache whole and usable."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from native import build

HERE = Path(__file__).parent

pytestmark = pytest.mark.skipif(
    "LD_PRELOAD" in os.environ, reason="a sanitizer has replaced the allocator already"
)


@pytest.fixture(scope="module")
def allocator(tmp_path_factory):
    target = tmp_path_factory.mktemp("allocator") / "failing_allocator.so"
    return build(target, [HERE / "failing_allocator.cc"], "-O1", "-fPIC", "-shared")


@pytest.mark.slow
@pytest.mark.parametrize("settings", ["float16", "q8 in two groups", "freed windows", "retrieval"])
def test_every_allocation_of_every_call(allocator, settings):
    done = subprocess.run(
        [sys.executable, HERE / "sweep.py", settings],
        env={**os.environ, "LD_PRELOAD": str(allocator), "PYTHONPATH": str(HERE.parent)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    counts = json.loads(done.stdout)
    assert min(counts[call] for call in ("prefill", "tree", "load", "pull")) > 5, counts
    # Making room must never need any.
    assert [counts[call] for call in ("pop", "remove", "clear", "release")] == [0] * 4, counts
    assert counts.get("clear with a backlog", 0) == 0, counts


def test_a_process_that_reaches_its_limit():
    code = """
import itertools, resource, numpy as np
from memory.test_footprint import memory
from reference import fill, make_cache

cache = make_cache(max_tokens=1 << 20, kv_dtype="q8")
rows = fill(np.random.default_rng(0), cache, -1, 1001)[:, :, :3]
for room in range(200, 6000, 450):
    resource.setrlimit(resource.RLIMIT_AS, (memory("VmSize") + room * 1024, -1))
    try:
        for seq in itertools.count():
            cache.fork_sequence(-1, seq)
            cache.write(seq, *rows)
    except MemoryError:
        resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
    for seq in filter(cache.__contains__, range(seq + 1)):
        cache.remove_sequence(seq)
    assert cache.stats().used_pages == 63
"""
    environment = {**os.environ, "PYTHONPATH": str(HERE.parent)}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)
