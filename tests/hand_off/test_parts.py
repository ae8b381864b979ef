"""When a sender's parts leave."""

import itertools
import os
import time

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kvffi
from hand_off.helpers import LAYERS, Side, random_tokens, run_layers, stored_entries
from kvffi.transfer import _sending
from waiting import eventually

KEY, TOKENS = kvffi.RequestKey(1), random_tokens(100)
HEAD_AND_TICKET = 2


@pytest.fixture
def sides(store):
    sender = Side(store)
    sender.cache.add_sequence(0)
    return sender, Side(store)


def test_small_steps_make_few_parts_for_each_layer(store, sides):
    sender, receiver = sides
    with sender.transfer.send(KEY, sender.cache, 0, length=100):
        for start in range(0, 100, 20):
            run_layers(sender.cache, 0, TOKENS[:, :, start : start + 20])
            time.sleep(0.02)  # in which the pump could send
    assert stored_entries(store) <= HEAD_AND_TICKET + 2 * LAYERS + 1
    assert_array_equal(receiver.pull(KEY), TOKENS)


@pytest.mark.threads
def test_large_parts_leave_at_once_and_again_after_a_pop(store, sides, monkeypatch):
    monkeypatch.setattr(_sending, "_LEAST_PART_BYTES", 1)
    (sender, receiver), parts = sides, itertools.count(1)

    def wait_for_the_part(layer):
        expected = HEAD_AND_TICKET + next(parts)
        eventually(lambda: stored_entries(store) == expected)

    with sender.transfer.send(KEY, sender.cache, 0, length=300):
        for _ in range(3):
            run_layers(sender.cache, 0, TOKENS[:, :, :70], wait_for_the_part)
        sender.cache.pop(0, 210)
        for _ in range(3):
            run_layers(sender.cache, 0, TOKENS)
    assert_array_equal(receiver.pull(KEY), np.tile(TOKENS, (1, 1, 3, 1, 1)))


def test_a_window_that_comes_later_drops_nothing_unsent(sides, monkeypatch):
    monkeypatch.setattr(_sending.SequenceSender, "_run_pump", lambda self: None)
    sender, receiver = sides
    with sender.transfer.send(KEY, sender.cache, 0, length=100):
        run_layers(sender.cache, 0, TOKENS)
        sender.cache.enable_window(0, 64)
        sender.cache.write(0, *TOKENS)
    assert_array_equal(receiver.pull(KEY), TOKENS)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_cannot_end_its_parents_transfer(sides):
    sender, receiver = sides
    child = None
    try:
        with sender.transfer.send(KEY, sender.cache, 0, length=100):
            run_layers(sender.cache, 0, TOKENS)
            if child := os.fork():
                assert os.waitpid(child, 0)[1] == 0
    except RuntimeError as error:
        if child == 0:
            os._exit("forked" not in str(error))
        raise
    finally:
        if child == 0:
            os._exit(2)
    assert_array_equal(receiver.pull(KEY), TOKENS)
