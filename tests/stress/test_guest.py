"""kvffi leaves the process that it lives in as it found it."""

import contextlib
import os
import subprocess
import sys
import threading

import numpy as np
import pytest
import tvm
from tvm_ffi import Shape

from processes import child_environment
from reference import make_cache

PRELUDE = """
import os, signal, sys, threading
import numpy as np, tvm, kvffi
from reference import make_cache

def use():
    cache = make_cache()
    cache.add_sequence(0)
    with cache.forward([0], [300]):
        cache.attention(0, np.ones((300, 4, 32), "f2"), *np.ones((2, 300, 2, 32), "f2"))

def threads():
    return len(os.listdir("/proc/self/task"))
"""


def run_python(code, *wrapper, **settings):
    inherited = {
        name: value for name, value in child_environment().items() if "_THREADS" not in name
    }
    done = subprocess.run(
        [*wrapper, sys.executable, "-c", code],
        env=inherited | settings,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@pytest.mark.parametrize("variable", ["OMP_NUM_THREADS=1", "TVM_NUM_THREADS=2"])
def test_affinity_stays(variable):
    code = """
for cores in (os.sched_getaffinity(0), {max(os.sched_getaffinity(0))}):
    os.sched_setaffinity(0, cores)
    use()
    print(os.sched_getaffinity(0) == cores)
"""
    assert run_python(PRELUDE + code, **dict([variable.split("=")])) == ["True"] * 2


def test_callers_share_one_pool():
    code = """
use()
before, barrier = threads(), threading.Barrier(7)
for _ in range(6):
    threading.Thread(target=lambda: (use(), barrier.wait(), barrier.wait())).start()
barrier.wait()
print(threads() - before)
barrier.wait()
"""
    assert run_python(PRELUDE + code, TVM_NUM_THREADS="2") == ["6"]


def test_a_models_pool_is_shared_and_no_second_one_starts():
    code = """
from tvm_cache import start_tvms_pool
start_tvms_pool()
before = threads()
use()
print(threads() - before, int(tvm.get_global_func("kvffi.build_info")()["threads"]))
"""
    assert run_python(PRELUDE + code, TVM_NUM_THREADS="2") == ["0", "2"]


def test_a_forked_child_exits_normally():
    code = """
use()
if (child := os.fork()) == 0:
    signal.alarm(20)
    use()
    sys.exit(0)
print(os.waitpid(child, 0)[1])
"""
    assert run_python(PRELUDE + code, TVM_NUM_THREADS="2") == ["0"]


@pytest.mark.parametrize(("quota", "cores"), [(50_000, 1), (150_000, 2), (-1, 4096)])
def test_a_containers_quota_limits_the_threads(quota, cores):
    if subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode:
        pytest.skip("there are no private mount namespaces here")
    control_groups = f"""
mount -t tmpfs none /sys/fs/cgroup && mkdir /sys/fs/cgroup/cpu
echo '{quota if quota > 0 else "max"} 100000' > /sys/fs/cgroup/cpu.max
echo {quota} > /sys/fs/cgroup/cpu/cpu.cfs_quota_us
echo 100000 > /sys/fs/cgroup/cpu/cpu.cfs_period_us
exec "$@"
"""
    code = """
import os, tvm_ffi, kvffi.cli._options
print(int(tvm_ffi.get_global_func("kvffi.build_info")()["threads"]))
kvffi.cli._options.use_threads(None)
print(os.environ["TVM_NUM_THREADS"])
"""
    got = run_python(code, "unshare", "-rm", "sh", "-ec", control_groups, "sh")
    assert got == [str(min(cores, len(os.sched_getaffinity(0))))] * 2


def test_a_step_of_tvms_protocol_passes_from_thread_to_thread():
    def elsewhere(call, *arguments):
        thread = threading.Thread(target=call, args=arguments)
        thread.start()
        thread.join()

    cache, kv = make_cache(num_layers=1, num_qo_heads=2), np.ones((5, 2, 32), np.float16)
    cache.add_sequence(0)
    begin = tvm.get_global_func("vm.builtin.kv_state_begin_forward")
    elsewhere(begin, cache, Shape([0]), Shape([5]))
    assert cache.length(0) == 5
    elsewhere(cache.attention, 0, kv, kv, kv)
    assert cache.length(0) == 5
    elsewhere(tvm.get_global_func("vm.builtin.kv_state_end_forward"), cache)
    assert (np.from_dlpack(cache.read(0)[0]) == kv).all()


@contextlib.contextmanager
def interrupted_at(moment):
    """Python raises an interrupt where a function begins, or where a call returns."""

    def count(frame, event, argument):
        nonlocal moment
        moment -= event in ("call", "c_return")
        if moment < 0:
            raise KeyboardInterrupt

    sys.setprofile(count)
    try:
        yield
    finally:
        sys.setprofile(None)


def test_an_interrupt_at_any_moment_leaves_no_step_open():
    cache = make_cache()
    cache.add_sequence(0)
    for moment in range(1000):
        try:
            with interrupted_at(moment), cache.forward([0], [1]):
                cache.query_positions()
            break
        except KeyboardInterrupt:
            sys.setprofile(None)
            cache.pop(0, cache.length(0))  # raises while a step is open
    assert 20 < moment < 999
