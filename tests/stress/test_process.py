"""Forking after use, and ending with everything still alive."""

import os
import subprocess
import sys

import pytest

from processes import child_environment

PRELUDE = """
import os, signal, sys, threading, time
import numpy as np
import kvffi
from reference import check_step, fill, make_cache, stored

rng, cache = np.random.default_rng(0), make_cache(model_id="m", max_tokens=4096, kv_dtype="q8")
manager, drafts = kvffi.KvCacheManager(ttl=0.05), kvffi.DraftTokenWorkspaceManager(8, 8, 8)
transfer = kvffi.Transfer("store", manager=manager)
fill(rng, cache, 0, 300)

def work(seq, rng):
    cache.fork_sequence(0, seq)
    check_step(rng, cache, {seq: stored(cache, seq)}, [20], factor=4)
    cache.save(seq, f"file-{seq}", durable=False)
    manager.bind_sequence(kvffi.PrefixKey(seq), cache, seq)
    manager.release(kvffi.PrefixKey(seq))
    manager.add_batch([np.ones(3)])  # left to expire
    drafts.free_slots(drafts.alloc_slots(1))
    cache.remove_sequence(seq)
    cache.load(seq, f"file-{seq}")
    cache.remove_sequence(seq)

def in_child(call):
    if (child := os.fork()) == 0:
        signal.alarm(60)
        call()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0

def in_background(call, *arguments):
    threading.Thread(target=call, args=arguments, daemon=True).start()

def keep_working(seq):
    while True:
        work(seq, np.random.default_rng(seq))
"""
ON_TVMS_POOL = "import tvm_cache; tvm_cache.start_tvms_pool()\n"

# Its allocator can stay locked in the child of a fork, and it fails its own check when pthread_exit
# unwinds a daemon thread.
not_under_asan = pytest.mark.skipif(
    "libasan" in os.environ.get("LD_PRELOAD", ""),
    reason="GCC's AddressSanitizer cannot fork or exit while other threads work",
)


@pytest.fixture(params=["", ON_TVMS_POOL], ids=["own threads", "TVM's threads"])
def run(request, tmp_path):
    def run_python(code):
        settings = {"PYTHONWARNINGS": "ignore", "TVM_NUM_THREADS": "2", "OPENBLAS_NUM_THREADS": "1"}
        done = subprocess.run(
            [sys.executable, "-c", request.param + PRELUDE + code],
            env=child_environment(**settings),
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert (done.returncode, done.stderr) == (0, "")

    return run_python


@not_under_asan
def test_a_fork_while_other_threads_work(run):
    run("""
work(1, rng)
for seq in (2, 3):
    in_background(keep_working, seq)

def child():
    work(1, rng)
    manager.add_batch([np.ones(3)])
    while manager.stats().batches:  # expiry goes on
        time.sleep(0.01)
    cache.clear()
    manager.clear()
    assert cache.stats().sequences == 0

for _ in range(15):
    in_child(child)
work(1, rng)
""")


def test_a_fork_undoes_the_steps_of_other_threads_and_leaves_their_transfers(run):
    run("""
key, begun, forked = kvffi.RequestKey(1), threading.Event(), threading.Event()

def send():
    with transfer.send(key, cache, 0, length=305), cache.forward([0], [5]):
        begun.set()
        forked.wait()

def child():
    assert cache.length(0) == 300
    work(1, rng)
    cache.remove_sequence(0)  # in the parent, this would cancel the transfer

in_background(send)
begun.wait()
in_child(child)
forked.set()
transfer.pull(key, cache=cache)
assert manager.fork_sequence(key, 1) == 305
""")


def test_exit_with_everything_alive(run):
    run("""
work(1, rng)
manager.bind_sequence(kvffi.PrefixKey(1), cache, 0)
kvffi.KvCacheManager.default().add_batch([np.ones(3)])
kvffi.PrefixStore(cache, "store").publish(0, range(300))
transfer.attach(cache, rank=0)
views = np.from_dlpack(cache.read(0)[0]), drafts.alloc_workspace(True)
sending = transfer.send(kvffi.RequestKey(2), cache, 0, length=310)
sending.__enter__()
step = cache.forward([0], [5])
step.__enter__()
""")


@not_under_asan
def test_exit_while_daemon_threads_work(run):
    run("""
for seq in (2, 3):
    in_background(keep_working, seq)
time.sleep(0.3)
""")


@not_under_asan
def test_a_fork_undoes_the_loads_and_pulls_of_other_threads(run):
    run("""
key, large = kvffi.RequestKey(1), make_cache(model_id="m", max_tokens=50_000, kv_dtype="q8")
fill(rng, large, 0, 50_000)
large.save(0, "large", durable=False)
large.clear()

def child():
    assert 0 not in large or large.length(0) == 50_000
    large.clear()
    assert large.stats().used_pages == 0

for _ in range(5):
    in_background(large.load, 0, "large")
    while 0 not in large:
        pass
    in_child(child)
    large.remove_sequence(0)

with transfer.send(key, cache, 0, length=305):
    in_background(lambda: transfer.pull(key, cache=large))
    while not large.stats().used_pages:
        pass
    in_child(child)
    fill(rng, cache, 0, 5)
""")


def test_exit_with_a_session_open(run):
    run("""
import tvm_ffi
tvm_ffi.register_global_func("tests.part", lambda: make_cache())
session = kvffi.disco.Session(shards=2)
sharded = kvffi.disco.ShardedCache(session, session.call("tests.part"), model_id="m")
sharded.attach_store("store", rank=0)
""")
