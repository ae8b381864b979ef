"""A failed allocation raises MemoryError, and leaves the cache whole and usable."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from kvffi._ffi import library_path
from native import build
from processes import child_environment

HERE = Path(__file__).parent

pytestmark = pytest.mark.skipif(
    "LD_PRELOAD" in os.environ, reason="a sanitizer has replaced the allocator already"
)


@pytest.fixture(scope="module")
def allocator(tmp_path_factory):
    target = tmp_path_factory.mktemp("allocator") / "failing_allocator.so"
    return build(target, [HERE / "failing_allocator.cc"], "-O1", "-fPIC", "-shared")


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", ["float16", "q8 in two groups", "r3", "freed windows", "retrieval", "states"]
)
def test_every_allocation_of_every_call(allocator, settings):
    done = subprocess.run(
        [sys.executable, HERE / "sweep.py", settings],
        env=child_environment(LD_PRELOAD=str(allocator)),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    counts = json.loads(done.stdout)
    assert min(counts[call] for call in ("prefill", "load", "pull")) > 5, counts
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
    subprocess.run([sys.executable, "-c", code], env=child_environment(), check=True)


@pytest.mark.parametrize("call", ["write", "attention"])
@pytest.mark.parametrize("warm", [0, 9000], ids=["first call", "later call"])
def test_threads_that_start_with_no_room_left(call, warm):
    """The child of a fork starts its pool anew, on the stacks that the parent's threads left."""
    code = f"""
import os, resource, threading, numpy as np
from reference import make_cache
threading.Thread(target=threading.Event().wait, daemon=True).start()
cache = make_cache(num_layers=1, num_qo_heads=2, max_tokens=1 << 20)
rows = np.ones((1, 400_000, 2, 32), np.float16)
def write(seq):
    cache.write(seq, rows, rows)
def attention(seq):
    with cache.forward([seq], [300]):
        assert (np.from_dlpack(cache.attention(0, *[rows[0, :300]] * 3)) == 1).all()
cache.add_sequence(0), cache.add_sequence(1), cache.write(0, *[rows[:, :{warm}]] * 2)
for room in (0, 4, 16, 64, 68, 72, 256, 8200, 8208, 8260):
    if not os.fork():
        size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (size + room * 1024, -1))
        try:
            {call}(1)
        except MemoryError:
            assert cache.length(1) == 0
        resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
        attention(0)
        os._exit(0)
    assert os.wait()[1] == 0, room
"""
    environment = child_environment(KVFFI_NUM_THREADS="4")
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)


def test_no_thread_local_variable_has_a_destructor():
    """glibc aborts if it has no memory to register one. cpp/support/per_thread.h does without."""
    assert b"__cxa_thread_atexit" not in library_path().read_bytes()
