"""What kvffi asks of CUDA's runtime, which only the emulator can tell."""

import numpy as np
import pytest
import tvm_ffi

import emulation
from emulation import take_calls
from gpu import copy_to, get, put, scratch_for
from kvffi import _ffi, vllm

from ..vllm.test_cpu import Batch

pytestmark = emulation.MARKS


def default_device():
    return str(vllm.allocate_kv_cache(8, 1, 1, 16, 1)[0].device)


def test_calls_only_launch_on_the_callers_stream_and_the_tensors_device(rng):
    batch = Batch(rng, [600])
    arguments = batch.arguments(**scratch_for(batch.query, 600))
    arguments = {k: x if isinstance(x, int) else put(x, "cuda:1") for k, x in arguments.items()}
    caches = [arguments["key_cache"], arguments["value_cache"]]
    key, value, slots = (put(x, "cuda:1") for x in (*batch.kv[0], batch.slots[0]))
    take_calls()
    with tvm_ffi.use_raw_stream(tvm_ffi.device("cuda:1"), 1234):
        vllm.reshape_and_cache(key, value, *caches, slots)
        vllm.single_query_cached_kv_attention(**arguments)  # splits, and then merges
        vllm.copy_blocks(caches, [0, 1])
    assert take_calls() == ["launch 1 1234"] * 4
    assert default_device() == "cuda:0"  # the current device is back to what it was


def test_two_gpus_do_not_mix():
    first, second = (vllm.allocate_kv_cache(8, 1, 1, 16, 2, device=f"cuda:{i}") for i in (0, 1))
    with pytest.raises(ValueError, match="must be on cuda:0, but is on cuda:1"):
        vllm.copy_blocks(first + second, [0, 1])


def test_copies_wait_unless_they_stay_on_one_gpu():
    tensors = [np.arange(5)]
    for device, calls in (
        ("cuda:0", ["allocate 0 0", "copy 0 0", "wait 0 0"]),
        ("cuda:0", ["allocate 0 0", "copy 0 0"]),
        ("cuda:1", ["allocate 1 0", "wait 1 0", "copy 0 0", "wait 0 0"]),
        ("cpu", ["copy 1 0", "wait 1 0"]),
    ):
        take_calls()
        tensors.append(copy_to(tensors[-1], device))
        assert take_calls() == calls
    np.testing.assert_array_equal(get(tensors[-1]), tensors[0])
    tensors.clear()
    assert sorted(take_calls()) == ["free 0 0", "free 0 0", "free 1 0"]


@pytest.mark.parametrize(
    ("variable", "device"),
    [("", "cuda:0"), ("cpu", "cpu:0"), ("cuda", "cuda:0"), (" CUDA:1", "cuda:1")],
)
def test_the_default_device(monkeypatch, variable, device):
    monkeypatch.setenv("KVFFI_DEVICE", variable)
    assert default_device() == device


@pytest.mark.parametrize(
    ("setting", "value", "message"),
    [
        ("driver", 0, "no NVIDIA driver"),
        ("driver", 12040, "driver is for CUDA 12.4; update it to 13.0"),
        ("gpus", 0, "no CUDA-capable device"),
        ("capability", 75, "the GPU is sm_75, and the kernels need sm_80"),
    ],
)
def test_what_is_missing_is_named(setting, value, message):
    with emulation.setting(setting, value):
        assert message in _ffi.get("kvffi.build_info")()["cuda"]
        assert default_device() == "cpu:0"
        with pytest.raises(RuntimeError, match=message):
            vllm.allocate_kv_cache(8, 1, 1, 16, 1, device="cuda")


def test_a_gpu_that_is_not_there():
    with pytest.raises(RuntimeError, match="cannot use cuda:2: the number of GPUs is 2"):
        vllm.allocate_kv_cache(8, 1, 1, 16, 1, device="cuda:2")
