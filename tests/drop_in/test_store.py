"""install(store=...): what an engine that shows its cache no token reuses, and what it must not."""

import gc
import os
import shutil
import subprocess
import sys
import threading

import numpy as np
import pytest
import tvm

import kvffi
import small_engine
from processes import child_environment
from small_engine import FULL, SLIDING, VOCAB, Engine, random_weights, rows_run, tensor

PROMPT = np.random.default_rng(1).integers(VOCAB, size=200).tolist()
LEFT_OVER = len(PROMPT) % 32


@pytest.fixture
def plain(library):
    with kvffi.install():
        return Engine(library())


@pytest.fixture
def restarted(library, tmp_path):
    """An engine whose store has the prompt from an earlier one."""
    with kvffi.install(store=tmp_path):
        assert Engine(library()).ask(PROMPT)[1] == len(PROMPT)
    with kvffi.install(store=tmp_path):
        yield Engine(library())


def check(engine, plain, parts, rows):
    logits, ran = engine.ask(*parts)
    np.testing.assert_allclose(logits, plain.ask(*parts)[0], atol=2e-4)
    assert ran == rows


@pytest.mark.parametrize("options", [{}, {"free_windows": True}])
def test_a_prompt_outlives_its_engine(library, any_store, options):
    gemma = library(kinds=(SLIDING, FULL), model_type="gemma3", sliding_window_size=40)
    with kvffi.install(**options):
        plain = Engine(gemma)
    for rows in (len(PROMPT), LEFT_OVER):
        with kvffi.install(store=any_store, **options):
            engine = Engine(gemma)
            check(engine, plain, [PROMPT], rows)
        assert engine.cache.stats().sequences == 0


def test_each_chunk_is_looked_up(restarted, plain):
    for engine in (plain, restarted):
        engine.add(0)
    for chunk, rows in [(PROMPT[:70], 6), (PROMPT[70:128], 32), (PROMPT[128:], LEFT_OVER)]:
        expected, before = plain.prefill({0: [chunk]}), rows_run.total()
        np.testing.assert_allclose(restarted.prefill({0: [chunk]}), expected, atol=2e-4)
        assert rows_run.total() - before == rows
    assert restarted.cache.stats().reused_tokens == len(PROMPT) - 6 - 32 - LEFT_OVER


def test_decoded_and_accepted_tokens_are_stored(library, tmp_path, plain):
    with kvffi.install(store=tmp_path):
        engine = Engine(library())
        engine.add(0)
        engine.prefill({0: [PROMPT[:20]]})
        engine.call("fork_sequence", 0, 1, -1)
        for token in PROMPT[20:62]:
            engine.decode({0: 0, 1: token})
        engine.verify(1, [PROMPT[62], PROMPT[63] ^ 1, PROMPT[63]], [-1, 0, 0], 2)
    with kvffi.install(store=tmp_path):
        check(Engine(library()), plain, [PROMPT[:70]], 6)


def test_rows_that_are_no_embeddings_end_reuse_and_are_not_stored(restarted, plain):
    changed = plain.embed(PROMPT[100:101])
    changed[0, -1] += 1
    for _ in range(2):
        check(restarted, plain, [PROMPT[:100], changed, PROMPT[101:]], len(PROMPT) - 96)
    check(restarted, plain, [PROMPT], LEFT_OVER)


def test_rows_that_the_host_changes_after_embed_are_not_taken_for_their_ids(restarted, plain):
    logits = []
    for engine in (plain, restarted):
        engine.add(0)
        rows = engine.model["embed"](tensor(PROMPT, np.int32), engine.weights)
        rows.copyfrom(rows.numpy() * 1.5)
        logits.append(engine.run("prefill", {0: len(PROMPT)}, rows.numpy()))
    np.testing.assert_allclose(*logits, atol=2e-4)
    check(restarted, plain, [PROMPT], LEFT_OVER)


def test_every_row_that_is_asked_for_is_computed(restarted, plain):
    logits = []
    for engine in (plain, restarted):
        engine.add(0), engine.add(1)
        rows, wanted = engine.embed(PROMPT + PROMPT), tensor([399, 70, 199], np.int32)
        before = rows_run.total()
        logits.append(engine.run("batch_prefill", {0: 200, 1: 200}, rows, wanted))
    np.testing.assert_allclose(*logits, atol=2e-4)
    assert rows_run.total() - before == 200 - 64 + LEFT_OVER


def test_all_hidden_states_are_returned(restarted, caplog):
    for seq in (0, 1):
        restarted.add(seq)
        rows = restarted.embed(PROMPT)
        assert len(restarted.run("prefill_to_last_hidden_states", {seq: 200}, rows)) == 200
    (message,) = caplog.messages
    assert "hidden state" in message


def test_a_model_that_has_extend_goes_on_with_it(library, tmp_path):
    """Such a model's `prefill` attends only within its step."""
    rows_run.clear()
    with kvffi.install(store=tmp_path):
        engine = Engine(library(extend=True))
        engine.ask(PROMPT), engine.ask(PROMPT)
    assert rows_run == {"prefill": len(PROMPT), "extend": LEFT_OVER}


def test_other_weights_and_other_libraries_get_nothing(restarted, library):
    weights = random_weights()
    matrix = weights[1].numpy()
    matrix[3, 5] += 1
    weights[1] = tensor(matrix)
    assert Engine(library(), weights).ask(PROMPT)[1] == len(PROMPT)
    assert Engine(library(extend=True)).ask(PROMPT)[1] == len(PROMPT)


def test_a_copy_of_the_library_elsewhere_hits(restarted, library, tmp_path_factory):
    copy = shutil.copy(library(), tmp_path_factory.mktemp("copy"))
    assert Engine(copy).ask(PROMPT)[1] == LEFT_OVER


def test_a_weight_that_changes_in_place_is_noticed(restarted, plain):
    check(restarted, plain, [PROMPT], LEFT_OVER)
    original = plain.weights[1].numpy()
    changed = original.copy()
    changed[3, 5] += 1
    for matrix in (changed, original):
        for engine in (plain, restarted):
            engine.weights[1].copyfrom(matrix)
        check(restarted, plain, [PROMPT], len(PROMPT))
    check(restarted, plain, [PROMPT], LEFT_OVER)


def test_a_weight_that_changes_between_the_first_embed_and_its_step_is_noticed(restarted, plain):
    rows, changed = restarted.embed(PROMPT), plain.weights[1].numpy()
    changed[3, 5] += 1
    for engine in (plain, restarted):
        engine.weights[1].copyfrom(changed)
    check(restarted, plain, [rows], len(PROMPT))


def test_a_library_that_is_replaced_while_loaded_is_not_trusted(library, tmp_path, caplog):
    path = tmp_path / "model.so"
    with kvffi.install(store="memory://"):
        for source in (library(), library(extend=True)):
            os.replace(shutil.copy(source, tmp_path / "next"), path)
            engine = Engine(path)
        assert [engine.ask(PROMPT)[1] for _ in range(2)] == [len(PROMPT)] * 2
    assert "file has changed" in caplog.text


@pytest.mark.parametrize("pops", [False, True])
def test_a_host_can_retry_after_the_model_fails(restarted, plain, monkeypatch, pops):
    restarted.add(0), plain.add(0)
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="model failed"):
        patch.setattr(small_engine, "failing_layers", {1})
        restarted.prefill({0: [PROMPT]})
    if pops:
        restarted.call("end_forward"), restarted.call("popn", 0, len(PROMPT))
    logits = [engine.prefill({0: [PROMPT[::-1]]}) for engine in (plain, restarted)]
    np.testing.assert_allclose(*logits, atol=2e-4)


def test_a_step_that_only_just_fits_still_runs(restarted, library, plain):
    tight = Engine(library(), tokens=len(PROMPT) - 16)  # the pool has one page more
    for engine in (plain, tight):
        engine.add(0)
        engine.prefill({0: [PROMPT[:5]]})
    logits = [engine.prefill({0: [PROMPT[5:]]}) for engine in (plain, tight)]
    np.testing.assert_allclose(*logits, atol=2e-4)
    assert tight.call("get_num_available_pages") == 0


def test_a_store_that_fails_costs_no_answer(library, tmp_path, plain, caplog):
    (tmp_path / "file").touch()
    with kvffi.install(store=tmp_path / "file" / "store"):
        check(Engine(library()), plain, [PROMPT], len(PROMPT))
    assert "store" in caplog.text


@pytest.mark.parametrize(
    ("facts", "reason"),
    [
        ({"tensor_parallel_shards": 2}, "shards"),
        ({"pipeline_parallel_stages": 2}, "stages"),
        ({"kv_state_kind": "rnn_state"}, "rnn_state"),
    ],
)
def test_what_cannot_be_followed_reuses_nothing_and_says_so_once(library, caplog, facts, reason):
    with kvffi.install(store="memory://"):
        engine = Engine(library(**facts))
        assert [engine.ask(PROMPT)[1] for _ in range(2)] == [len(PROMPT)] * 2
    (message,) = caplog.messages
    assert "reuses no stored prompts" in message and reason in message


def test_without_a_store_nothing_is_wrapped(library, monkeypatch, tmp_path):
    monkeypatch.setenv("KVFFI_STORE", str(tmp_path))
    with kvffi.install(store=False):
        assert tvm.runtime.load_module(str(library())).kind == "relax.VMExecutable"
        engine = Engine(library())
    assert engine.model.module.kind == "relax.VirtualMachine"
    assert [engine.ask(PROMPT)[1] for _ in range(2)] == [len(PROMPT)] * 2


def test_the_pages_that_a_new_cache_commits_early_leave_no_trace(library, plain, tmp_path, caplog):
    with kvffi.install(store=tmp_path):
        engine = Engine(library())
        assert engine.cache.stats() == plain.cache.stats()
        assert engine.call("get_num_available_pages") == plain.call("get_num_available_pages")
    assert not [record for record in caplog.records if record.levelname != "INFO"]


def test_a_bad_location_is_refused_at_once():
    with pytest.raises(ValueError, match="neither a folder nor a known URL"):
        kvffi.install(store="valky://localhost:1")


def test_an_engine_that_goes_leaves_its_prompts_and_frees_its_cache(library, tmp_path):
    with kvffi.install(store=tmp_path):
        engine = Engine(library(), random_weights(7))
        engine.ask(PROMPT)
        name = engine.cache.model_id
        del engine
        gc.collect()
        assert Engine(library(), random_weights(7)).ask(PROMPT)[1] == LEFT_OVER
    for thread in threading.enumerate():
        if thread.name == "kvffi flush":
            thread.join()
    gc.collect()
    assert name not in [cache.model_id for cache in kvffi.caches()]


def test_an_exit_after_a_signal_that_the_host_handles_flushes(library, tmp_path):
    """The store is slow, so that most of the prompt is unwritten when the signal comes."""
    code = f"""
import os, signal, sys, time
import kvffi, small_engine
from kvffi.stores._folder import FolderStore
put = FolderStore.put
FolderStore.put = lambda *args, **options: (time.sleep(0.1), put(*args, **options))[1]
small_engine.Engine({str(library())!r}).ask({PROMPT})
assert signal.signal(signal.SIGTERM, lambda *_: sys.exit(0)) == signal.SIG_DFL
os.kill(os.getpid(), signal.SIGTERM)
"""
    variables = child_environment(KVFFI_INSTALL="1", KVFFI_STORE=str(tmp_path))
    ended = subprocess.run(
        [sys.executable, "-c", code], env=variables, capture_output=True, text=True
    )
    assert (ended.returncode, ended.stderr) == (0, "")
    with kvffi.install(store=tmp_path):
        assert Engine(library()).ask(PROMPT)[1] == LEFT_OVER
