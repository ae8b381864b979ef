"""kvffi beside other libraries: their streams, DLPack, and their captures of CUDA graphs.

The emulator runs a stream's work only when something waits for it, so a missing wait shows as NaN.
"""

import contextlib
import ctypes
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import tvm_ffi

import emulation
import kvffi
from emulation import PROCESS, on_stream, take_calls
from gpu import cache_on, put, scratch_for
from kvffi import _ffi, _streams, vllm
from reference import assert_close, attention, check_step, fill, normal, random_kv, stored, to_numpy

from ..vllm.test_cpu import Batch

pytestmark = emulation.MARKS
CAPTURED, SPOILT = 77, 901


@contextlib.contextmanager
def capture(stream=CAPTURED, outcome=0):
    """Another library's capture, in CUDA's default mode."""
    graph, stream = ctypes.c_void_p(), ctypes.c_void_p(stream)
    assert PROCESS.cudaStreamBeginCapture(stream, 0) == 0
    try:
        yield graph
    finally:
        status = PROCESS.cudaStreamEndCapture(stream, ctypes.byref(graph))
    assert status == outcome


def consume(tensor, stream):
    """Reads a tensor as another library does, which names its stream as DLPack has it."""
    plain = tvm_ffi.from_dlpack(tensor.__dlpack__(stream=stream))
    with on_stream(stream if stream and stream > 1 else 0):
        return to_numpy(plain)


@pytest.fixture
def torch_stream(monkeypatch):
    """Plays a PyTorch whose current stream is 55."""
    cuda = SimpleNamespace(
        is_initialized=lambda: True,
        current_device=lambda: 0,
        current_stream=lambda index: SimpleNamespace(cuda_stream=55),
    )
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda))


@pytest.fixture
def step(rng):
    """A cache with an empty sequence, the arguments of a step on the GPU, and its result."""
    cache = cache_on("cuda", num_layers=1).cache
    cache.add_sequence(0)
    arrays = [normal(rng, (5, heads, 32)) for heads in (4, 2, 2)]
    return cache, [put(x) for x in arrays], attention(*arrays)


@pytest.mark.parametrize("stream", [None, 1, 8, 9])
def test_a_consumers_stream_waits_for_a_result_and_the_host_does_not(step, stream):
    cache, arguments, want = step
    with on_stream(8), cache.forward([0], [5]):
        out, positions = cache.attention(0, *arguments), cache.query_positions()
    assert isinstance(out, tvm_ffi.Tensor) and out.shape == want.shape
    take_calls()
    out.__dlpack__(stream=stream, max_version=(1, 0))
    assert take_calls() == []
    assert_close(consume(out, stream), want)
    assert consume(positions, stream).tolist() == list(range(5))


def test_a_consumer_that_asks_for_no_order_gets_none(step):
    cache, arguments, _ = step
    with on_stream(8), cache.forward([0], [5]):
        out = cache.attention(0, *arguments, out=put(np.zeros((5, 4, 32), np.float16)))
    assert not consume(out, -1).any()


def test_a_result_is_waited_for_again_after_a_merge(step):
    cache, (q, k, v), want = step
    with on_stream(8), cache.forward([0], [5]):
        parts = *cache.cross_attention(0, q), *cache.self_attention(0, q, k, v)
    with on_stream(9):
        kvffi.merge_attention(*parts)
    assert_close(consume(parts[0], 10), want)


def test_a_result_that_another_stream_still_reads_is_not_written_over(step):
    cache, (q, k, v), want = step
    copy = _ffi.get("kvffi._copy_to")
    with on_stream(8), cache.forward([0], [5]):
        taken = tvm_ffi.from_dlpack(cache.attention(0, q, k, v).__dlpack__(stream=9))
        with on_stream(9):
            kept = copy(taken, taken.device)  # only queued
        del taken
        for other in [cache.self_attention(0, q, v, k) for _ in range(20)]:
            to_numpy(other[0])
    with on_stream(9):
        assert_close(kept, want)


def test_a_hand_off_that_is_all_prefix_is_ready_for_any_stream():
    data, prefix, key = np.arange(9, dtype=np.uint8), kvffi.PrefixKey(1), kvffi.RequestKey(2)
    transfer = kvffi.Transfer("memory://", manager=(manager := kvffi.KvCacheManager()))
    manager.bind(prefix, manager.add_batch([put(data)]), size=9)
    transfer.push_tensors(key, [data], start=9)
    with on_stream(8):
        transfer.pull(key, prefix=prefix, device="cuda")
    np.testing.assert_array_equal(consume(manager.query(key)[0], 9), data)


def test_the_class_of_other_tensors_stays_as_it_was(step):
    before = type(tvm_ffi.from_dlpack(np.zeros(1)))
    cache, arguments, _ = step
    with cache.forward([0], [5]):
        assert isinstance(cache.attention(0, *arguments), before)
    assert type(tvm_ffi.from_dlpack(np.zeros(1))) is before is not _streams.Result


@pytest.mark.parametrize("versioned", [True, False])
@pytest.mark.parametrize(("stream", "told"), [(0, 1), (8, 8)])
def test_a_producer_is_told_the_callers_stream(step, stream, told, versioned):
    cache, (q, k, v), want = step
    streams = []

    class Foreign:
        __dlpack_device__ = q.__dlpack_device__

        def __dlpack__(self, *, stream=None, **newer):
            if newer and not versioned:
                raise TypeError("unexpected keyword")
            streams.append(stream)
            return q.__dlpack__(**newer)

    with on_stream(stream), cache.forward([0], [5]):
        assert_close(cache.attention(0, Foreign(), k, v), want)
    assert streams == [told]


@pytest.mark.parametrize(("tvms", "used"), [(0, "55"), (8, "8")])
def test_calls_with_no_pytorch_tensor_go_on_its_stream(step, torch_stream, tvms, used):
    cache, (q, k, v), _ = step
    caches = vllm.allocate_kv_cache(32, 1, 2, 16, 2, device="cuda")
    manager, key = kvffi.KvCacheManager(), kvffi.PrefixKey(1)
    manager.bind(key, manager.add_batch([put(np.zeros(9, np.uint8))]), offset=0, size=4)
    take_calls()
    with on_stream(tvms):
        vllm.reshape_and_cache(k, v, *caches, range(5))
        vllm.copy_blocks(caches, [0, 1])
        vllm.reconstruct_from_cache(*caches, [16])
        out = put(np.zeros((1, 4, 32), np.float16))
        vllm.single_query_cached_kv_attention_v1(out, *caches, [[1]], [5], 16, 5, out)
        with cache.forward([0], [5]):
            cache.attention(0, q, k, v)
            cache.query_positions()
            kvffi.merge_attention(*cache.cross_attention(0, q), *cache.self_attention(0, q, k, v))
        cache.fork_sequence(0, 1, position=3)
        with cache.forward([1], [5]):
            cache.append(0, k, v)
        cache.write(1, *cache.read(0))
        manager.shrink(key)
    queued = [call.split() for call in take_calls() if not call.startswith(("allocate", "free"))]
    assert {stream for _, _, stream in queued} == {used}


def test_the_emulator_spoils_a_capture_as_cuda_does():
    with capture(outcome=SPOILT), ThreadPoolExecutor(1) as thread:
        assert thread.submit(PROCESS.cudaStreamSynchronize, ctypes.c_void_p(5)).result() != 0


@pytest.mark.parametrize("kv_dtype", [None, "q8"])
def test_a_step_under_capture_is_refused_and_harms_nothing(rng, kv_dtype):
    cache = cache_on("cuda", kv_dtype=kv_dtype)
    fill(rng, cache, 0, 40)
    cache.fork_sequence(0, 1, position=21)  # a step must first copy its last page
    before = {seq: stored(cache, seq) for seq in (0, 1)}
    q, (k, v) = put(normal(rng, (1, 4, 32))), map(put, random_kv(rng, cache, 1)[:, 0])
    refused = pytest.raises(RuntimeError, match="CUDA graph is being captured.*outside the capture")
    with capture() as graph:
        with refused, on_stream(CAPTURED), cache.forward([1], [1]):
            pass
        for call in (
            lambda: cache.attention(0, q, k, v),
            lambda: cache.attention(0, q, k, v, out=q),
            lambda: cache.append(0, k, v),
            lambda: cache.read(0),
            lambda: cache_on("cuda"),
            lambda: to_numpy(q),
            lambda: vllm.allocate_kv_cache(8, 1, 1, 16, 1, device="cuda"),
        ):
            with refused, cache.forward([1], [1]), on_stream(CAPTURED):
                call()
        with on_stream(CAPTURED):
            cache.fork_sequence(0, 2, position=21)
            cache.pop(2, 0)
    PROCESS.cudaGraphLaunch(graph, None)
    before[2] = before[1]
    for seq, kv in before.items():
        np.testing.assert_array_equal(stored(cache, seq), kv)
    check_step(rng, cache, before, [1, 1, 1], factor=2)


def test_the_default_stream_is_refused_while_a_stream_that_it_holds_up_is_captured(step):
    cache, _, _ = step
    stream = ctypes.c_void_p()
    PROCESS.cudaStreamCreate(ctypes.byref(stream))
    with (
        capture(stream.value),
        pytest.raises(RuntimeError, match="being captured"),
        cache.forward([0], [1]),
    ):
        pass


def test_other_threads_save_load_and_step_during_a_capture(rng, tmp_path):
    cache = cache_on("cuda", kv_dtype="q8")
    fill(rng, cache, 0, 100)

    def work():
        cache.save(0, tmp_path / "file")
        other = cache_on("cuda", kv_dtype="q8")
        other.load(0, tmp_path / "file")
        check_step(rng, other, {0: stored(cache, 0)}, [1], factor=2)

    with capture(), ThreadPoolExecutor(1) as thread:
        thread.submit(work).result()
    mode = ctypes.c_int(0)
    cache.read(0)
    PROCESS.cudaThreadExchangeStreamCaptureMode(ctypes.byref(mode))
    assert mode.value == 0  # as it was


def test_a_capturing_stream_can_take_an_earlier_result(step):
    cache, arguments, want = step
    with on_stream(8), cache.forward([0], [5]):
        out = cache.attention(0, *arguments)
    with capture():
        plain = tvm_ffi.from_dlpack(out.__dlpack__(stream=CAPTURED))
    assert_close(plain, want)


def test_a_graph_replays_vllms_functions(rng):
    batch = Batch(rng, [600])
    arguments = batch.arguments(**scratch_for(batch.query, 600))
    for name in ("key_cache", "value_cache"):
        arguments[name] = np.zeros_like(to_numpy(arguments[name]))
    arguments = {name: x if isinstance(x, int) else put(x) for name, x in arguments.items()}
    caches = [arguments["key_cache"], arguments["value_cache"]]
    key, value, slots = map(put, (*batch.kv[0], batch.slots[0]))
    with capture() as graph, on_stream(CAPTURED):
        vllm.reshape_and_cache(key, value, *caches, slots)
        vllm.single_query_cached_kv_attention(**arguments)
    assert not to_numpy(caches[0]).any()
    PROCESS.cudaGraphLaunch(graph, None)
    assert_close(arguments["out"], batch.expected())
