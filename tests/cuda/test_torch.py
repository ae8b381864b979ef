"""PyTorch's tensors, streams and graphs, which need a real GPU."""

import pytest

from kvffi import vllm
from reference import assert_close

from ..vllm.test_cpu import Batch
from .gpu import scratch_for

pytestmark = pytest.mark.gpu


def test_a_graph_captures_a_step_and_replays_it_with_new_lengths(rng):
    """Capture fails if a call allocates, waits or leaves the capturing stream."""
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")

    def put(array):
        return array if isinstance(array, int) else torch.from_dlpack(array).cuda()

    batch = Batch(rng, [1500])
    arguments = batch.arguments(**scratch_for(batch.query, 1500))
    arguments = {name: put(x) for name, x in arguments.items()}
    caches = [arguments[name].zero_() for name in ("key_cache", "value_cache")]
    key, value, slots = map(put, (*batch.kv[0], batch.slots[0]))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        vllm.reshape_and_cache(key, value, *caches, slots)
        vllm.single_query_cached_kv_attention(**arguments)
    assert not caches[0].any()  # captured, and not run
    for length in (1500, 70):
        arguments["context_lens"].fill_(length)
        graph.replay()
        batch.kv[0] = batch.kv[0][:, :length]
        assert_close(arguments["out"].cpu().numpy(), batch.expected())
