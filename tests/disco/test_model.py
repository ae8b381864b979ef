"""The function table, the cache and the bundled model on workers."""

import json

import numpy as np
import pytest
import tvm
from tvm import relax
from tvm.contrib import tvmjs
from tvm_ffi import Shape

import kvffi
from disco.sessions import opened, values
from kvffi.llm.decoding.drafters import ModelDrafter
from kvffi.llm.decoding.generation import Report, generate
from kvffi.llm.decoding.speculation import Speculator
from kvffi.llm.model import Model
from llm.models import random_tokens, reference_logits, start

PROMPT = random_tokens(40)


@pytest.fixture
def model(session, tiny_folder):
    session.import_module("disco.on_workers")
    return Model(tiny_folder, session=session, max_tokens=640)


def test_shards_with_stages_match_numpy(model, tiny_folder):
    tokens, sequence = random_tokens(70), start(model)
    rows = [model.extend(sequence, tokens[:60]), model.extend(sequence, tokens[60:61])]
    rows += list(model.score(sequence, tokens[61:]))
    np.testing.assert_allclose(rows, reference_logits(tiny_folder, tokens)[59:], atol=0.02)


def test_each_worker_holds_only_its_share(session, model, tiny_folder):
    whole = Model(tiny_folder)
    total = sum(np.from_dlpack(param).nbytes for param in whole.params)
    table = np.from_dlpack(
        whole.params[0]
    ).nbytes  # the embedding in one stage, the head in the other
    for reply in session.gather("tests.weights_held", model.params):
        assert json.loads(reply)["bytes"] - table == pytest.approx((total - 2 * table) / 4, rel=0.1)
    sizes = [stats.bytes_per_token for stats in model.cache.stats()]
    assert sizes == [whole.cache.stats().bytes_per_token / 4] * 4


def test_prefix_reuse_and_tree_drafts(model, tiny_folder):
    local, report = Model(tiny_folder), Report()
    expected = list(generate(local, PROMPT, 12))
    assert list(generate(model, PROMPT, 12)) == expected
    speculator = Speculator(model, ModelDrafter(local, model), length=3, width=2)
    assert list(generate(model, PROMPT, 12, speculator=speculator, report=report)) == expected
    assert (report.reused_tokens, speculator.accepted) == (32, speculator.drafted)
    assert [stats.used_pages for stats in model.cache.stats()] == [0] * 4


def test_storage_types(session, tiny_folder):
    logits = []
    for model in (Model(tiny_folder, kv_dtype=("q8", "q4"), session=s) for s in (None, session)):
        sequence = start(model)
        model.extend(sequence, PROMPT[:32])
        logits.append(model.score(sequence, PROMPT[32:]))
    rounding = np.abs(logits[0] - reference_logits(tiny_folder, PROMPT)[32:]).mean()
    assert np.abs(logits[0] - logits[1]).mean() < rounding / 2


def test_errors_come_back_and_change_nothing(model, tiny_folder):
    sequence = start(model)
    model.extend(sequence, PROMPT[:-1])
    with pytest.raises(KeyError, match="999"):
        model.extend(999, [1])
    with pytest.raises(KeyError, match="999"):
        model.table["kv_state_popn"](model._state, 999, 1)
    with pytest.raises(ValueError, match="token id is out of range"):
        model.extend(sequence, [1, 5000])
    with pytest.raises(kvffi.CacheFullError):
        model.extend(start(model), random_tokens(1000))
    # Outside a step the first stage fails, while the second waits for its rows.
    with pytest.raises(RuntimeError, match="step"):
        model.table["decode"](model.table.empty([1, 1, 72], "float32"), model._state, model.params)
    expected = reference_logits(tiny_folder, PROMPT)[-1]
    np.testing.assert_allclose(model.extend(sequence, PROMPT[-1:]), expected, atol=0.02)


def test_a_snapshot_is_complete_or_refused(session, model, tiny_folder, tmp_path):
    folder, sequence = tmp_path / "saved", start(model)
    for part in (PROMPT[:20], PROMPT[20:-1]):  # the second snapshot replaces the first
        model.extend(sequence, part)
        model.cache.save(sequence, folder, tokens=PROMPT[: model.cache.length(sequence)])
    with pytest.raises(KeyError):
        model.cache.save(999, folder)
    parts = sorted(folder.glob("worker-*"))
    assert len(list(folder.iterdir())) == len(parts) + 1 == 5

    fresh, whole = Model(tiny_folder, session=session), parts[3].read_bytes()
    for content, message in ((whole[:-1], "worker 3"), (parts[2].read_bytes(), "model_id")):
        parts[3].write_bytes(content)
        with pytest.raises(kvffi.SnapshotError, match=message):
            fresh.cache.load(7, folder)
    parts[3].unlink()
    with pytest.raises(kvffi.SnapshotError, match="incomplete"):
        fresh.cache.load(7, folder)
    assert 7 not in fresh.cache
    assert fresh.cache.add_sequence(8, tokens=PROMPT) == 0  # three workers' pages do not count

    parts[3].write_bytes(whole)
    fresh.cache.load(7, folder)
    np.testing.assert_array_equal(fresh.extend(7, PROMPT[-1:]), model.extend(sequence, PROMPT[-1:]))
    assert fresh.cache.add_sequence(9, tokens=PROMPT) == 32
    with opened("threaded") as (other, _):
        refusal = "saved with 'shards=2, stages=2', but this session has 'shards=1, stages=1'"
        with pytest.raises(kvffi.SnapshotError, match=refusal):
            Model(tiny_folder, session=other).cache.load(7, folder)


def test_the_tables_operations(session, model):
    table = model.table
    assert values(session, table.empty([1], "float32", worker0_only=True))[1:] == [None] * 3
    row = table.copy_to_worker0(np.ones((1, 2), np.float32), "row", [4, 2])
    local = table.copy_to_worker0(np.full(2, 3, np.int32), "row", [4], local_only=True)
    assert np.from_dlpack(local).tolist() == [3, 3]
    with pytest.raises(TypeError, match="holds float32"):
        table.copy_to_worker0(np.ones(1, np.int32), "row", [4, 2])

    manager = kvffi.DraftTokenWorkspaceManager(3, 5, 2, "float32", function_table=table)
    hidden = manager.alloc_workspace(require_hidden_states=True).draft_hidden_states_storage
    slots = table.copy_to_worker0(np.array(manager.alloc_slots(1), np.int32), "slots", [3])
    for tensor in (row, slots):
        session.call("runtime.disco.broadcast_from_worker0", tensor, False, tensor)
    table["scatter_hidden_states"](row, slots, hidden)
    table["copy_embedding_to_offset"](row, hidden, 0)
    assert values(session, hidden) == [[[1, 1], [0, 0], [1, 1]]] * 4

    model.extend(start(model), PROMPT)
    assert table["attention_kv_cache_get_total_sequence_length"](model._state) == 40
    shape_of = table.session_function(session.disco.get_global_func("vm.builtin.shape_of"))
    assert table.from_worker0(shape_of(hidden)) == Shape((3, 2))
    with pytest.raises(RuntimeError, match="No module named .absent"):
        table.debug_call_func_on_all_workers("kvffi._disco.import_module", "absent")


def test_a_models_own_functions_can_shard_whole_weights(tmp_path):
    step = {"func_name": "by_columns", "out_shape": [2, 3, 2], "out_dtype": "float32"}
    param = {"name": "w", "shape": [3, 2], "dtype": "float32", "preprocs": [step]}
    whole = tvm.te.placeholder((3, 4), "float32")
    parts = tvm.te.compute((2, 3, 2), lambda shard, i, j: whole[i, 2 * shard + j])
    split = tvm.te.create_prim_func([whole, parts]).with_attr("global_symbol", "by_columns")
    builder = relax.BlockBuilder(tvm.IRModule({"by_columns": split}))
    text = getattr(relax, "StringImm", None) or tvm.ir.StringImm
    with builder.function("_metadata", []):
        builder.emit_func_output(text(json.dumps({"tensor_parallel_shards": 2, "params": [param]})))
    tvm.compile(builder.get(), "llvm").export_library(str(tmp_path / "model.so"))
    weight = np.arange(12, dtype=np.float32).reshape(3, 4)
    tvmjs.dump_tensor_cache({"w": weight}, str(tmp_path), encode_format="raw", show_progress=False)

    with opened("threaded", shards=2) as (session, _):
        session.import_module("disco.on_workers")
        table = kvffi.FunctionTable(tmp_path / "model.so", session=session.disco, shards=2)
        held = values(session, table["tuple_getitem"](table.load_params(tmp_path), 0))
    assert held == [weight[:, :2].tolist(), weight[:, 2:].tolist()]
    with pytest.raises(RuntimeError, match="session is closed"):
        table.empty([1], "int32")


@pytest.mark.parametrize("split", [{"shards": 3}, {"stages": 2}], ids=str)
def test_smollm2_on_workers_equals_one_process(smol_folder, split):
    def run(model):
        prompt = model.chat.prompt("Why is the sky blue?")
        return model.score(start(model), prompt), list(generate(model, prompt, 24))

    logits, text = run(Model(smol_folder))
    with opened("threaded", **split) as (session, _):
        split_logits, split_text = run(Model(smol_folder, session=session))
        if "shards" in split:
            assert run(Model(smol_folder, session=session, cache="tvm"))[1] == text
        else:
            with pytest.raises(ValueError, match="cannot tell a worker's stage"):
                Model(smol_folder, session=session, cache="tvm")
    np.testing.assert_allclose(split_logits, logits, atol=0.1)
    assert np.abs(split_logits - logits).mean() < 0.01
    assert split_text == text
