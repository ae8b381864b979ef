"""Many threads on one model: they share passes and the pool, and each gets its lone answer."""

import _thread
import concurrent.futures
import contextlib
import copy
import functools
import random
import threading

import pytest
import torch

import kvffi
from hugging_face.families import (
    CACHE,
    IS_OLDEST,
    LONGROPE,
    assert_close,
    passes,
    served,
    tiny,
    tokens_in,
)
from kvffi.transformers import _scheduler, attach
from kvffi.transformers._admission import Admission
from waiting import eventually

pytestmark = pytest.mark.usefixtures("short_chunks")

PATIENCE = 60  # seconds, after which a wait counts as a deadlock


@pytest.fixture
def model():
    return tiny("llama", num_hidden_layers=2)


@pytest.fixture
def patient(monkeypatch):
    """A pass waits for the threads of the last one, however loaded the machine is."""
    monkeypatch.setattr(_scheduler, "_LEAST_PATIENCE", 2.0)
    monkeypatch.setattr(_scheduler, "_MOST_PATIENCE", 2.0)


def prompt(length, seed=0):
    return torch.randint(3, 190, (1, length), generator=torch.Generator().manual_seed(seed))


def answer(model, ids, count=8, on_step=None, **options):
    """The logits of each step. It holds no cache afterwards."""
    seen = []

    def note(tokens, scores):
        seen.append(scores.clone())
        if on_step:
            on_step(len(seen))
        return scores

    model.generate(ids, max_new_tokens=count, logits_processor=[note], **options)
    return torch.stack(seen)


def in_background(work, *arguments, **options):
    """A daemon, so that a deadlock fails the test and does not hang it."""
    future = concurrent.futures.Future()

    def run():
        try:
            future.set_result(torch.no_grad()(work)(*arguments, **options))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def together(works):
    return [future.result(PATIENCE) for future in [*map(in_background, works)]]


def meeting(count):
    """Lets `count` generations leave their first step together."""
    barrier = threading.Barrier(count, timeout=PATIENCE)
    return lambda step: step == 1 and barrier.wait()


def assert_idle(attached):
    stats = attached.stats()
    assert (stats.sequences, stats.used_pages, stats.window_used_bytes) == (0, 0, 0)
    assert (stats.running, stats.waiting) == (0, 0)


def test_decode_steps_share_passes(model, patient):
    texts = [prompt(10 + 7 * seed, seed) for seed in range(6)]
    expected, meet = [answer(model, ids, 12) for ids in texts], meeting(6)
    with served(model) as attached, passes() as shapes:
        assert_close(
            together([functools.partial(answer, model, ids, 12, meet) for ids in texts]), expected
        )
        assert shapes.count((6, 1)) >= 6 and attached.stats().mean_batch > 2
        assert_idle(attached)


def test_a_lone_caller_waits_for_nobody(model, patient, monkeypatch):
    dispatch, delays = _scheduler.Scheduler._dispatch, []
    monkeypatch.setattr(_scheduler.Scheduler, "_dispatch", lambda own: delays.append(dispatch(own)))
    with served(model):
        answer(model, prompt(100))
        in_background(answer, model, prompt(20)).result(PATIENCE)
    assert delays and not any(delays)


def test_calls_that_arrive_together_compute_their_shared_prompt_once(model):
    texts = [torch.cat([prompt(400), prompt(9, seed)], 1) for seed in range(1, 7)]
    expected = [answer(model, ids, 1) for ids in texts]
    with served(model), passes() as shapes:
        assert_close(
            together([functools.partial(answer, model, ids, 1) for ids in texts]), expected
        )
    assert tokens_in(shapes) < 400 + 6 * (64 + 9)


def test_a_long_prefill_holds_up_a_decoding_call_for_one_chunk_at_a_time(model, patient):
    def start_the_other(step):
        if step == 2:
            other.append(in_background(answer, model, prompt(480), 1))
            eventually(lambda: attached.stats().running == 2, PATIENCE)

    other = []
    with served(model) as attached, passes() as shapes:
        answer(model, prompt(10, 1), 60, start_the_other)
        other[0].result(PATIENCE)
    assert shapes.count((1, 48 + 1)) >= 8 and (1, 48) not in shapes[-20:]


def test_threads_with_another_autocast_are_not_mixed(model):
    def run(enabled, meet=None):
        with torch.autocast("cpu", enabled=enabled):
            return answer(model, prompt(20), 8, meet)

    with served(model), passes() as shapes:
        expected, meet = [run(False), run(True)], meeting(2)
        found = together([functools.partial(run, enabled, meet) for enabled in (False, True)])
    assert_close(found[0], expected[0])
    assert (found[1] - expected[1]).norm() < 0.05 * expected[1].norm()
    assert all(shape[0] == 1 for shape in shapes)


def test_dynamic_rope_rotates_each_user_by_their_own_length():
    rope = {"rope_type": "dynamic", "factor": 4.0}
    model = tiny("llama", rope_parameters=rope, max_position_embeddings=64)
    texts, meet = [prompt(length) for length in (20, 60, 80, 300)], meeting(4)
    expected = [answer(copy.deepcopy(model), ids) for ids in texts]
    with served(model):
        assert_close(
            together([functools.partial(answer, model, ids, 8, meet) for ids in texts]), expected
        )
    with served(model, frozen=True):  # one after another, as on a server's thread
        assert_close([answer(model, ids) for ids in texts[::-1]], expected[::-1])


def test_one_callers_bad_token_harms_no_other(model, patient):
    def spoil(tokens, scores):
        meet(tokens.shape[1] - 19)
        return (
            torch.nn.functional.pad(scores, (0, 1), value=99) if tokens.shape[1] == 24 else scores
        )

    expected, meet = answer(model, prompt(30)), meeting(3)
    with served(model) as attached:
        good = [in_background(answer, model, prompt(30), 8, meet) for _ in range(2)]
        with pytest.raises(IndexError):
            model.generate(prompt(20), max_new_tokens=8, logits_processor=[spoil])
        assert_close([own.result(PATIENCE) for own in good], [expected] * 2)
        assert_idle(attached)


def test_ctrl_c_during_a_shared_pass_harms_no_other(model, patient, monkeypatch):
    def embed(*arguments):
        if arguments[1].shape == (2, 1) and not interrupts:
            interrupts.append(_thread.interrupt_main())
        return plain(*arguments)

    expected, meet, plain, interrupts = (
        answer(model, prompt(30), 20),
        meeting(2),
        torch.embedding,
        [],
    )
    with served(model) as attached:
        monkeypatch.setattr(torch, "embedding", embed)
        other = in_background(answer, model, prompt(30), 20, meet)
        with pytest.raises(KeyboardInterrupt):
            answer(model, prompt(20), 20, meet)
        assert_close(other.result(PATIENCE), expected)
        assert_idle(attached)


@pytest.mark.parametrize("max_tokens", [4096, 128], ids=["room", "full"])
def test_a_stuck_streamer_holds_up_no_other_even_with_its_pages(model, max_tokens):
    expected, stuck, go_on = answer(model, prompt(100)), threading.Event(), threading.Event()
    with served(model, max_tokens=max_tokens) as attached:
        slow = in_background(
            answer, model, prompt(100), 8, lambda n: n == 3 and (stuck.set(), go_on.wait(PATIENCE))
        )
        assert stuck.wait(PATIENCE)
        in_background(answer, model, prompt(100, 1)).result(PATIENCE)
        go_on.set()
        assert_close(slow.result(PATIENCE), expected)
        assert_idle(attached)


def test_a_full_pool_makes_callers_wait_in_the_order_of_their_arrival(model, monkeypatch):
    def first_step(seed, step):
        if step == 1:
            order.append(seed)
            assert seed or go_on.wait(PATIENCE)

    monkeypatch.setattr("kvffi.transformers._admission._STALLED_AFTER", PATIENCE)
    order, go_on, futures = [], threading.Event(), []
    with served(model, max_tokens=128) as attached:
        for seed in range(5):
            note = functools.partial(first_step, seed)
            futures.append(in_background(answer, model, prompt(100, seed), 4, note))
            eventually(lambda count=seed: order and attached.stats().waiting == count, PATIENCE)
        assert attached.stats().running == 1
        go_on.set()
        [future.result(PATIENCE) for future in futures]
    assert order == [0, 1, 2, 3, 4]


def test_only_a_request_that_cannot_fit_alone_or_beside_held_caches_fails(model):
    with served(model, max_tokens=128) as attached:
        good = [in_background(answer, model, prompt(60, seed), 30) for seed in range(3)]
        for length, count in [(200, 1), (100, 60)]:
            with pytest.raises(kvffi.CacheFullError, match="max_tokens="):
                answer(model, prompt(length), count)
        [own.result(PATIENCE) for own in good]
        held = model(prompt(100))[CACHE]
        with pytest.raises(kvffi.CacheFullError):
            in_background(answer, model, prompt(60, 1)).result(PATIENCE)
        del held
        assert_idle(attached)


def test_a_request_that_failed_may_have_made_room(monkeypatch):
    """It can end between another's finding the pool full and its looking for one to suspend."""
    monkeypatch.setattr("kvffi.transformers._admission._STALLED_AFTER", PATIENCE)
    admission = Admission()
    failing = in_background(admission.as_request, lambda own: admission.call(own, lambda: 1 / 0))
    with pytest.raises(ZeroDivisionError):
        failing.result(PATIENCE)
    assert admission.pages_may_come_free()


def suspended_midway(model, ids, count, rival, on_resume=lambda: None, **options):
    """A generation that gives its pages to the prompt `rival` after its third step."""

    def give_way(step):
        if step == 3:
            in_background(answer, model, rival, 1).result(PATIENCE)
            on_resume()

    return answer(model, ids, count, give_way, **options)


@pytest.mark.parametrize("kv_dtype", [None, "q8"])
def test_rows_that_are_copied_out_still_share_their_pages(model, kv_dtype, monkeypatch):
    monkeypatch.setattr("kvffi.transformers._admission._STALLED_AFTER", 0)
    model.model.norm.register_forward_hook(lambda *_: None)
    ids = torch.cat([prompt(70, 1), prompt(70, 2)])

    def beams():
        cache = model(ids[:, :-1])[CACHE]
        cache.batch_repeat_interleave(3)
        return {"num_beams": 3, CACHE: cache}

    with attach(model, max_tokens=288, kv_dtype=kv_dtype) as attached:
        expected = answer(model, ids, 6, **beams())
        assert_close(suspended_midway(model, ids, 6, prompt(280), **beams()), expected)
        assert_idle(attached)


def test_a_copied_out_call_takes_its_pages_back_from_a_newer_one(model, monkeypatch):
    def give_way(step):
        if step == 1:
            rivals.append(in_background(answer, model, prompt(100, 1), 1, hold_the_pool))
            assert holds.wait(PATIENCE)
            in_background(answer, model, prompt(5), 1).result(PATIENCE)  # whose end lets it in
            monkeypatch.setattr("kvffi.transformers._admission._STALLED_AFTER", PATIENCE)

    def hold_the_pool(step):
        holds.set()
        assert go_on.wait(PATIENCE)

    monkeypatch.setattr("kvffi.transformers._admission._STALLED_AFTER", 0)
    model.model.norm.register_forward_hook(lambda *_: None)
    rivals, holds, go_on = [], threading.Event(), threading.Event()
    expected = answer(model, prompt(100))
    with attach(model, max_tokens=144) as attached:
        assert_close(answer(model, prompt(100), 8, give_way), expected)
        go_on.set(), rivals[0].result(PATIENCE)
        assert_idle(attached)


@pytest.mark.skipif(IS_OLDEST, reason="its Phi-3 drops the cache there, and sends only one token")
def test_an_answer_that_crosses_longropes_limit_needs_room_for_one_sequence():
    model = tiny("phi3", rope_parameters=LONGROPE, original_max_position_embeddings=64)
    expected = answer(model, prompt(50), 30)
    with served(model, max_tokens=96) as attached:
        assert_close(answer(model, prompt(50), 30), expected)
        assert_idle(attached)


def test_a_suspended_prefill_does_not_count_its_own_chunks_as_a_hit(model, monkeypatch):
    monkeypatch.setattr("kvffi.transformers._admission._STALLED_AFTER", PATIENCE)
    with served(model, max_tokens=256) as attached:

        def until_waiting(step):
            eventually(lambda: attached.stats().waiting, PATIENCE)

        first = in_background(answer, model, prompt(100, 1), 1, until_waiting)
        eventually(lambda: attached.stats().used_pages > 6, PATIENCE)
        answer(model, prompt(200, 2), 1), first.result(PATIENCE)
        assert attached.stats().reused_tokens == 0


class CancelledError(Exception):
    pass


@pytest.mark.parametrize("kind", ["plain", "windows", "q8", "longrope", "hook"])
def test_sixteen_threads_in_a_pool_for_three(kind):
    family = {"windows": "gemma2", "longrope": "phi3"}.get(kind, "llama")
    changes = {"rope_parameters": LONGROPE, "original_max_position_embeddings": 64}
    model = tiny(family, **changes if kind == "longrope" else {})
    if kind == "hook":  # then a suspended call cannot be computed again, and is copied out
        model.model.norm.register_forward_hook(lambda *_: None)
    rng, longest = random.Random(kind), 330 if kind == "windows" else 110

    def request(seed):
        ids = torch.cat([prompt(rng.choice([1, 40])), prompt(rng.randint(5, longest), seed)], 1)
        count, beams = rng.randint(5, 30), rng.choice([1, 1, 2])
        cancels = rng.random() < 0.2 and rng.randint(1, count)
        # Rounding could flip a choice, so each token is forced, by a margin that outweighs it.
        forced = [rng.sample(range(3, 190), 2) for _ in range(count)]

        def run():
            seen = []

            def force(tokens, scores):
                seen.append(scores.clone())
                if len(seen) == cancels:
                    raise CancelledError
                chosen = torch.full_like(scores, -1e4)
                chosen[:, forced[len(seen) - 1]] = torch.tensor([0, -1 - len(seen) % 3 / 7])
                return chosen

            with contextlib.suppress(CancelledError):
                model.generate(ids, max_new_tokens=count, num_beams=beams, logits_processor=[force])
            return torch.stack(seen)

        return run

    requests = [[request(10 * thread + n) for n in range(1, 3)] for thread in range(16)]
    works = [lambda own=own: [run() for run in own] for own in requests]
    expected = [work() for work in works]
    options = {"max_tokens": 3 * (longest + 70), "kv_dtype": "q8" if kind == "q8" else None}
    with attach(model, **options) as attached:
        futures, most_waiting = [*map(in_background, works)], 0
        while concurrent.futures.wait(futures, 0.01).not_done:
            most_waiting = max(most_waiting, attached.stats().waiting)
        assert most_waiting > 0
        for future, lone in zip(futures, expected, strict=True):
            for found, theirs in zip(future.result(), lone, strict=True):
                assert (found - theirs).norm() < (0.05 if kind == "q8" else 1e-4) * theirs.norm()
        assert_idle(attached)


class SlowStore(kvffi.Store):
    def __init__(self):
        self.memory = kvffi.open_store("memory://")
        self.writing, self.go_on = threading.Event(), threading.Event()

    def put(self, *arguments, **options):
        self.writing.set()
        self.go_on.wait(PATIENCE)
        return self.memory.put(*arguments, **options)

    def get(self, key):
        return self.memory.get(key)

    def take(self, key):
        return self.memory.take(key)

    def delete(self, key):
        return self.memory.delete(key)

    def exists(self, key):
        return self.memory.exists(key)

    def close(self):
        pass


@pytest.mark.parametrize("spill", [False, True])
def test_a_slow_store_delays_only_the_writer_or_with_spill_nobody(model, spill):
    store = SlowStore()
    with served(model, store=store, spill=spill):
        writer = in_background(answer, model, prompt(100))
        assert store.writing.wait(PATIENCE)
        answer(model, prompt(5))
        if spill:
            writer.result(PATIENCE)
        assert writer.done() == spill
        store.go_on.set()
        writer.result(PATIENCE)
    with served(model, store=store) as attached:
        answer(model, prompt(100))
        stats = attached.stats()
    assert (stats.prefix_hits, stats.reused_tokens, stats.tiers[0].hit_tokens) == (1, 96, 96)


@pytest.mark.parametrize("spill", [False, True])
def test_a_cancelled_answer_stores_its_prompt(model, spill):
    def cancel(step):
        raise CancelledError

    store = kvffi.open_store("memory://")
    with served(model, store=store, spill=spill), pytest.raises(CancelledError):
        answer(model, prompt(100), 8, cancel)
    with served(model, store=store) as attached:
        answer(model, prompt(100))
        assert attached.stats().reused_tokens == 96
    with pytest.raises(ValueError, match="spill needs a store"):
        attach(model, spill=True)


def test_a_call_that_is_cancelled_while_suspended_stores_what_the_pool_kept(model, monkeypatch):
    def cancel():
        raise CancelledError

    monkeypatch.setattr("kvffi.transformers._admission._STALLED_AFTER", 0)
    store = kvffi.open_store("memory://")
    with served(model, store=store, max_tokens=256), pytest.raises(CancelledError):
        suspended_midway(model, prompt(130), 8, prompt(150, 1), cancel)
    with served(model, store=store) as attached:
        answer(model, prompt(130), 1)
        assert attached.stats().reused_tokens == 96
