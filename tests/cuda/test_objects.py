"""The draft workspace, the request cache and the function table, with their memory on a GPU."""

import numpy as np
import pytest

import kvffi
from gpu import get, put

pytestmark = pytest.mark.gpu


def test_the_draft_workspace():
    manager = kvffi.DraftTokenWorkspaceManager(4, 10, 6, "bfloat16", device="cuda")
    tensors = manager.alloc_workspace(require_hidden_states=True)
    assert [str(tensor.device) for tensor in tensors] == ["cuda:0"] * 3
    assert [get(tensor).nbytes for tensor in tensors] == [160, 160, 48]


def test_the_request_cache_views_and_shrinks(rng):
    rows = rng.integers(256, size=(3, 40), dtype=np.uint8)
    manager, key = kvffi.KvCacheManager(), kvffi.PrefixKey(1)
    manager.bind(key, manager.add_batch([put(rows)], batch_size=3), offset=40, size=40)
    for held in (120, 40):
        (view,) = manager.query(key)
        assert (str(view.device), manager.stats().bytes) == ("cuda:0", held)
        np.testing.assert_array_equal(get(view), rows[1])
        manager.shrink(key)


def test_the_function_table(tmp_path):
    tvm = pytest.importorskip("tvm")
    from small_models import model_module

    from ..test_function_table import PARAMS, WEIGHTS, dump

    library = tmp_path / "model.so"
    tvm.compile(model_module(["decode"], params=PARAMS), "llvm").export_library(str(library))
    table = kvffi.FunctionTable(library, device="cuda")
    params = table.load_params(dump(tmp_path, WEIGHTS))
    for param, name in zip(params, "ab", strict=True):
        np.testing.assert_array_equal(get(param), WEIGHTS[name], strict=True)

    rows = np.arange(6, dtype=np.float16).reshape(3, 2)
    source, target = table.copy_to_worker0(rows, "rows", [9, 2]), table.empty([5, 2], "float16")
    table["copy_embedding_to_offset"](source, target, 2)
    np.testing.assert_array_equal(get(target)[2:], rows)
    assert {str(tensor.device) for tensor in (*params, source, target)} == {"cuda:0"}
