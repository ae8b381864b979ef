"""The draft workspace, and the functions that speculation runs on."""

from collections import Counter

import numpy as np
import pytest
import tvm
import tvm_ffi
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule
from tvm import relax

import kvffi

SLOTS = 6


def call(name, *args):
    return tvm_ffi.get_global_func(f"kvffi.{name}")(*args)


class Slots(RuleBasedStateMachine):
    """Against a stack and a counter. A call that raises must change neither."""

    def __init__(self):
        super().__init__()
        self.manager = kvffi.DraftTokenWorkspaceManager(SLOTS, 4, 4)
        self.free, self.references = list(range(SLOTS)), Counter()

    @rule(count=st.integers(-1, SLOTS + 1))
    def alloc(self, count):
        self.alloc_counted([1] * count, count)

    @rule(counts=st.lists(st.integers(0, 3), max_size=4), count=st.none())
    def alloc_counted(self, counts, count):
        args = (len(counts), counts) if count is None else (count,)
        if min(counts, default=0) < 1 or len(counts) > len(self.free):
            with pytest.raises(kvffi.CacheFullError if min(counts, default=0) else ValueError):
                self.manager.alloc_slots(*args)
            return
        expected = [self.free.pop() for _ in counts]
        assert self.manager.alloc_slots(*args) == expected
        self.references.update(dict(zip(expected, counts, strict=True)))

    @rule(slots=st.lists(st.integers(-1, SLOTS), max_size=4))
    def free_any(self, slots):
        unknown = any(slot not in range(SLOTS) for slot in slots)
        if unknown or Counter(slots) - self.references:
            with pytest.raises(KeyError if unknown else ValueError):
                self.manager.free_slots(slots)
            return
        self.manager.free_slots(slots)
        for slot in slots:
            self.references[slot] -= 1
            if self.references[slot] == 0:
                self.free.append(slot)

    @rule(data=st.data(), once_too_often=st.booleans())
    def free_held(self, data, once_too_often):
        held = data.draw(st.permutations(list(self.references.elements())))
        self.free_any(held + held[:1] if once_too_often else held[:3])

    @rule()
    def clear(self):
        self.manager.clear()
        self.free, self.references = list(range(SLOTS)), Counter()

    @invariant()
    def counts_agree(self):
        assert self.manager.num_free_slots == len(self.free)


TestSlots = Slots.TestCase
TestSlots.settings = settings(max_examples=60, derandomize=True, deadline=None, database=None)


def test_workspace():
    manager = kvffi.DraftTokenWorkspaceManager(5, 7, 3, hidden_states_dtype=np.float32)
    probs, storage, hidden = manager.alloc_workspace()
    assert (probs.shape, probs.dtype, storage.shape, hidden) == ((5, 7), "float32", (5, 7), None)
    assert not np.shares_memory(np.from_dlpack(probs), np.from_dlpack(storage))
    hidden = manager.alloc_workspace(require_hidden_states=True).draft_hidden_states_storage
    assert (hidden.shape, hidden.dtype) == ((5, 3), "float32")


def test_bad_arguments():
    for sizes in ((0, 1, 1), (1, -1, 1), (1, 1, 0), (2**40, 1, 1)):
        with pytest.raises(ValueError, match="must be"):
            kvffi.DraftTokenWorkspaceManager(*sizes)
    with pytest.raises(TypeError, match="must be a FunctionTable"):
        kvffi.DraftTokenWorkspaceManager(1, 1, 1, function_table="table")
    with pytest.raises(ValueError, match="must have 2 entries"):
        kvffi.DraftTokenWorkspaceManager(4, 1, 1).alloc_slots(2, [1])


def test_a_relax_function_takes_slots_by_name():
    builder, name = relax.BlockBuilder(), "kvffi.draft"

    def emit(function, *args):
        args = [relax.prim_value(arg) if isinstance(arg, int) else arg for arg in args]
        return builder.emit(relax.Call(relax.ExternFunc(function), args, ty_args=[relax.AnyType()]))

    with builder.function("main", [], pure=False):
        manager = emit(f"{name}.create", 8, 16, 4)
        plain = emit(f"{name}.alloc_slots", manager, 3)
        emit(f"{name}.free_slots", manager, relax.ShapeExpr([6]))
        counted = emit(f"{name}.alloc_slots", manager, 2, relax.ShapeExpr([2, 1]))
        builder.emit_func_output(relax.Tuple([manager, plain, counted]))
    machine = relax.VirtualMachine(tvm.compile(builder.get(), "llvm"), tvm.cpu())
    manager, plain, counted = machine["main"]()
    assert isinstance(manager, kvffi.DraftTokenWorkspaceManager)
    assert (plain, counted, manager.num_free_slots) == ((7, 6, 5), (6, 4), 4)


@pytest.mark.parametrize(("kind", "dtype"), [("probs", np.float32), ("hidden_states", np.float16)])
def test_gather_and_scatter(kind, dtype):
    rows = np.random.default_rng(0).random((3, 9)).astype(dtype)
    slots, storage = np.array([4, 0, 2], np.int32), np.zeros((5, 9), dtype)
    call(f"scatter_{kind}", rows, slots, storage)
    np.testing.assert_array_equal(storage[slots], rows)
    assert not storage[[1, 3]].any()
    out = np.zeros((4, 9), dtype)
    call(f"gather_{kind}", storage, np.array([2, 0, 4, 0, 4])[::2], out)
    np.testing.assert_array_equal(out, [rows[2], rows[0], rows[0], np.zeros(9)])

    before = storage.copy()
    for source, indices, error in (
        (rows, [1, 5], ValueError),
        (rows, [1, -1], ValueError),
        (rows, [0, 1, 2, 3], ValueError),
        (rows[:, :8], [1], ValueError),
        (storage[:1], [1], ValueError),
        (rows.astype(np.float64), [1], TypeError),
    ):
        with pytest.raises(error):
            call(f"scatter_{kind}", source, np.array(indices), storage)
    np.testing.assert_array_equal(storage, before)


# Two Markov chains over four tokens: row t is the distribution after token t.
TARGET = np.array([[5, 3, 2, 0], [1, 1, 4, 4], [7, 1, 1, 1], [2, 3, 2, 3]], np.float32) / 10
DRAFT = np.array([[1, 2, 3, 4], [6, 2, 1, 1], [3, 3, 3, 1], [0, 1, 8, 1]], np.float32) / 10
CHAIN, TREE = [-1, 0, 1], [-1, 0, 0, 0, 1, 1, 2]
TRIALS = 6000
CHI_SQUARE_LIMIT = 31.3  # 11 degrees of freedom, exceeded by chance once in 1,000 seeds


def draw(rng, row):
    return int(np.searchsorted(row.cumsum(), rng.random() * row.sum(), side="right"))


def verify(target, draft, tokens, parents, uniform):
    return call("verify_drafts", target, draft, tokens, parents, uniform)


def verify_without_residual(target, draft, tokens, parents, uniform):
    """The usual mistake: after a rejection, draw from the target's own distribution."""
    leaf, _ = verify(target, draft, tokens, parents, uniform)
    return leaf, verify(target[[leaf]], draft, [tokens[leaf]], [-1], uniform[:1])[1]


def chi_square(verifier, parents, drawn):
    """How far the first two tokens of speculative sampling are from the target's."""
    rng, counts = np.random.default_rng(0), np.zeros((4, 4))
    for _ in range(TRIALS):
        tokens = [0]
        for node, parent in enumerate(parents[1:]):
            tokens.append(draw(rng, DRAFT[tokens[parent]]) if drawn else (node + 1) % 4)
        rows = DRAFT[np.take(tokens, parents[1:])] if drawn else np.eye(4, dtype="f")[tokens[1:]]
        uniform = rng.random(len(tokens), np.float32)
        leaf, following = verifier(TARGET[tokens], rows, tokens, parents, uniform)
        text = [following, draw(rng, TARGET[following])]
        while leaf > 0:
            text.insert(0, tokens[leaf])
            leaf = parents[leaf]
        counts[text[0], text[1]] += 1
    expected = TRIALS * TARGET[0][:, None] * TARGET
    assert not counts[expected == 0].any()
    return ((counts - expected)[expected > 0] ** 2 / expected[expected > 0]).sum()


@pytest.mark.parametrize("drawn", [True, False], ids=["drawn", "chosen"])
@pytest.mark.parametrize("parents", [CHAIN, TREE], ids=["chain", "tree"])
def test_verification_keeps_the_targets_distribution(parents, drawn):
    assert chi_square(verify, parents, drawn) < CHI_SQUARE_LIMIT


def test_that_test_fails_without_the_residual_distribution():
    assert chi_square(verify_without_residual, CHAIN, True) > 10 * CHI_SQUARE_LIMIT


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tokens": [0, 4, 1]}, "draft token"),
        ({"parents": [-1, 0, 2]}, "parent"),
        ({"parents": [0, 0, 1]}, "root"),
        ({"draft": DRAFT[:1]}, "rows in draft_probs"),
        ({"draft": np.zeros((2, 4), np.float32)}, "cannot have been drawn"),
        ({"target": np.full((3, 4), np.nan, np.float32)}, "no distribution"),
        ({"uniform": np.ones(3, np.float32)}, "uniform"),
    ],
)
def test_bad_drafts_are_refused(changes, message):
    good = {"target": TARGET[:3], "draft": DRAFT[:2], "tokens": [0, 1, 2], "parents": CHAIN}
    with pytest.raises(ValueError, match=message):
        verify(**good | {"uniform": np.zeros(3, np.float32)} | changes)
