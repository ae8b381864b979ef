"""The bundled model: the command line, the example, and TVM's functions through the table."""

import os
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import kvffi
from disco.sessions import opened
from hand_off.helpers import stored_entries
from kvffi.cli import main
from kvffi.llm.decoding.generation import generate
from kvffi.llm.model import Model
from llm.models import random_tokens, start, write_tiny
from processes import python

MESSAGE = "A prompt of two chunks, which ends inside a page. " * 11


@pytest.fixture
def run(capsys, tiny_folder):
    """Runs a command in this process, and gives its status, output and errors."""

    def run(command, *arguments):
        with mock.patch.dict(os.environ, TVM_NUM_THREADS="1"):
            status = main([command, "--model", str(tiny_folder), *map(str, arguments)])
        return status, *capsys.readouterr()

    return run


@pytest.mark.parametrize("kv_dtype", ["float16", "q8"])
def test_two_processes_give_the_text_of_one(run, store, store_location, tiny_folder, kv_dtype):
    answer = ("--max-tokens", 40, *(("--temperature", 1, "--seed", 3) if kv_dtype == "q8" else ()))
    _, expected, _ = run("generate", "--kv-dtype", kv_dtype, *answer, MESSAGE)
    request = ("--store", store_location, "--request", 2**64 - 1)
    options = ("--model", tiny_folder, "--kv-dtype", kv_dtype, "--threads", 1, *request)
    with python("-m", "kvffi", "prefill", *options, MESSAGE) as prefiller:
        status, text, errors = run("decode", *request, "--timeout", 60, *answer)
        assert (status, text) == (0, expected) and len(text) > 20, errors
        assert prefiller.wait() == 0 and "558 tokens" in prefiller.stderr.read()
    assert stored_entries(store) == 0


def test_decode_says_what_is_wrong_in_one_line(run, tmp_path):
    request = ("--store", tmp_path / "store", "--request", 5)
    other = write_tiny(tmp_path / "other", noise=0.1)
    assert run("prefill", *request, "Hello")[0] == 0
    status, _, errors = run("decode", *request, "--model", other)
    assert status == 1 and errors.splitlines()[-1].startswith("kvffi: the stored request 5 does")
    assert "its model_id is" in errors
    assert run("decode", *request, "--max-tokens", 2)[0] == 0
    status, text, errors = run("decode", *request, "--timeout", "0.1")
    assert (status, text, errors.count("\n")) == (1, "", 1) and "within 0.1 s" in errors


def test_the_router_example(tiny_folder):
    model, messages = Model(tiny_folder), ["Hello", "Goodbye"]
    answers = [model.chat.stream(generate(model, model.chat.prompt(m), 8)) for m in messages]
    expected = "".join("".join(answer) + "\n\n" for answer in answers)
    script = Path(__file__).parents[2] / "examples" / "router.py"
    with python(script, "--model", tiny_folder, "--max-tokens", 8, *messages) as router:
        assert router.stdout.buffer.read().decode() == expected, router.stderr.read()


def hand_over(sender, receiver, local):
    """As MLC-LLM does it: the receiver has a prefix, and computes the last token itself."""
    tokens, ours, theirs = random_tokens(70), start(sender), start(receiver)
    receiver.extend(theirs, tokens[:20])
    positions = receiver.table["kv_cache_disagg_prepare_recv"](receiver._state, theirs, 49)
    sender.table["kv_cache_disagg_mark_send"](sender._state, ours, 20, local(positions), 1)
    sender.extend(ours, tokens[:20])
    sender.extend(ours, tokens[20:69])
    logits = [model.extend(own, tokens[69:]) for model, own in ((sender, ours), (receiver, theirs))]
    np.testing.assert_array_equal(*logits)


def test_through_the_function_table(folder, tiny_folder):
    models = [Model(tiny_folder) for _ in range(2)]
    for rank, model in enumerate(models):
        kvffi.Transfer(folder).attach(model.cache, rank=rank)
    hand_over(*models, local=lambda positions: positions)


def test_each_worker_sends_to_its_equal(folder, tiny_folder, monkeypatch):
    monkeypatch.setenv("TVM_NUM_THREADS", "1")
    with opened("threaded", shards=2, stages=2) as (session, _):
        models = [Model(tiny_folder, session=session, max_tokens=640) for _ in range(2)]
        for rank, model in enumerate(models):
            model.cache.attach_store(str(folder), rank=rank)
        hand_over(*models, local=lambda positions: positions.debug_get_from_remote(0))
    assert stored_entries(folder) == 0
