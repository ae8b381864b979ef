"""Hosts schedule by the counts of TVM's protocol, so kvffi must give TVM's, call for call."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import tvm

import tvm_cache
from tvm_cache import Host, both, step_both

RECORDINGS = Path(__file__).parents[3] / "shared" / "mlc"
COUNTS = ("get_num_available_pages", "get_total_sequence_length", "empty")
SEQUENCES, CHUNK = 5, 48


@pytest.mark.parametrize(
    "name", ["shared-prefixes", "three-samples", "tight", "window-default", "window-tight"]
)
def test_a_recording_of_mlc_llms_engine(name):
    if not RECORDINGS.is_dir():
        pytest.skip("the recordings are not here")
    first, *calls = map(json.loads, (RECORDINGS / f"{name}.jsonl").read_text().splitlines())
    host = Host(tvm_cache.arguments(sizes=first[1][:4], window=first[1][4]), ours=True)
    for number, (function, arguments, *answer) in enumerate(calls, 2):
        short = function.removeprefix("kv_state_").removeprefix("attention_kv_cache_")
        got = getattr(host, short)(*arguments)
        assert not answer or got == answer[0], f"line {number}"


class TvmIsFull(Exception):
    """TVM's cache refused a step or a fork halfway, and cannot be used any more."""


class History:
    """Random calls on a small pool. Whatever TVM's cache accepts, kvffi's must accept too."""

    def __init__(self, seed):
        self.random, self.window = random.Random(seed), seed % 2 == 1
        sizes = SEQUENCES, self.random.choice([64, 128, 320]), CHUNK, 16
        self.ours, self.theirs = both(sizes=sizes, window=self.window, rope=1)
        self.live, self.next_id, self.calls = [], 0, []

    def call(self, name, *arguments):
        self.calls.append((name, *arguments))
        try:
            getattr(self.theirs, name)(*arguments)
        except tvm.error.InternalError as error:
            if "within sink size" in str(error) and name == "fork_sequence":
                return False
            raise TvmIsFull from error
        getattr(self.ours, name)(*arguments)
        for count in COUNTS:
            assert getattr(self.ours, count)() == getattr(self.theirs, count)(), (count, self.calls)
        return True

    def length(self, seq):
        return self.ours.cache.length(seq)

    def place(self, most):
        """Often at the edge of a page."""
        place = self.random.randint(0, most)
        return self.random.choice([place, place, place // 16 * 16, most])

    def add(self):
        if len(self.live) == SEQUENCES:
            return
        seq, self.next_id = self.next_id, self.next_id + 1
        if not self.live or self.random.random() < 0.3:
            self.call("add_sequence", seq)
        else:
            parent = self.random.choice(self.live)
            position = self.random.choice([-1, *map(self.place, [self.length(parent)] * 2)])
            if not self.call("fork_sequence", parent, seq, position):
                return
        self.live.append(seq)
        if self.window and self.random.random() < 0.7:
            size = self.random.randint(max(2, self.length(seq)), max(70, self.length(seq)))
            self.call("enable_sliding_window_for_seq", seq, size, self.place(size - 1))

    def remove(self):
        self.call("remove_sequence", self.live.pop(self.random.randrange(len(self.live))))

    def pop(self):
        seq = self.random.choice(self.live)
        count = self.length(seq) - self.place(self.length(seq))
        count = min(count, self.random.choice([3, 20, 999]))
        try:
            self.call("popn", seq, count)
        except ValueError as error:  # TVM does not check this, and corrupts the sequence
            assert "has dropped" in str(error)
            raise TvmIsFull from error

    def step(self):
        ids = self.random.sample(self.live, self.random.randint(1, len(self.live)))
        longest = self.random.choice([1, CHUNK // len(ids)])
        lengths = [self.random.randint(1, longest) for _ in ids]
        pages = sum(-(-length // 16) for length in lengths)
        if pages > self.theirs.get_num_available_pages() and self.random.random() < 0.9:
            return self.remove()  # as a host preempts; now and then it tries its luck instead
        if self.window or self.random.random() < 0.7:  # TVM has no trees with windows
            self.call("begin_forward", ids, lengths)
            return self.call("end_forward")
        tree = [self.random.randrange(node) if node else -1 for n in lengths for node in range(n)]
        self.call("begin_forward", ids, lengths, tree)
        self.call("end_forward")
        leaves = [self.random.randrange(-1, length) for length in lengths]
        return self.call("commit_accepted_token_tree_nodes", ids, leaves)

    def run(self):
        moves = [self.add] * 3 + [self.step] * 6 + [self.pop] * 2 + [self.remove]
        try:
            for _ in range(50):
                self.random.choice(moves if self.live else [self.add])()
        except TvmIsFull:
            return len(self.calls)
        while self.live:
            self.remove()
        assert self.ours.empty()
        return len(self.calls)


@pytest.mark.parametrize("first", range(0, 2000, 500))
def test_random_histories_give_tvms_counts(first):
    calls = [History(seed).run() for seed in range(first, first + 500)]
    assert np.median(calls) > 30  # few histories end early


@pytest.mark.parametrize(("position", "sinks"), [(40, 0), (32, 4), (20, 24)])
def test_the_pages_that_a_fork_shares_become_its_windows_sinks(rng, position, sinks):
    hosts = both(window=True, rope=1)
    for host in hosts:
        host.add_sequence(0)
    step_both(rng, hosts, [0], [40])
    for host in hosts:
        host.fork_sequence(0, 1, position)
        host.enable_sliding_window_for_seq(1, 50, sinks)
    for length in (30, 1, 17, 1):
        step_both(rng, hosts, [1, 0], [length, 1])
