import numpy as np
import pytest

from kvffi import _ffi
from reference import check_step, fill, make_cache, stored


def publish(rng, cache, tokens, salt=""):
    kv = fill(rng, cache, -1, len(tokens))
    cache.publish(-1, tokens, salt=salt)
    cache.remove_sequence(-1)
    return kv


def reused(cache, tokens, salt=""):
    count = cache.add_sequence(-2, tokens=tokens, salt=salt)
    cache.remove_sequence(-2)
    return count


def test_a_prompt_starts_on_its_longest_cached_prefix(rng):
    cache = make_cache()
    kv = publish(rng, cache, range(50))
    assert (cache.stats().cached_pages, cache.stats().used_pages) == (3, 0)
    assert [reused(cache, range(n)) for n in (0, 16, 17, 48, 49, 99)] == [0, 0, 16, 32, 48, 48]
    assert cache.add_sequence(0, tokens=[*range(40), *range(20)]) == 32
    check_step(rng, cache, {0: kv[:, :, :32]}, [28])
    assert (cache.stats().prefix_hits, cache.stats().reused_tokens) == (5, 176)


def test_salts_never_share(rng):
    cache = make_cache()
    kv = fill(rng, cache, 0, 33)
    cache.publish(0, range(33), salt="A")
    assert [reused(cache, range(33), salt) for salt in ("A", "B", "", "A\0")] == [32, 0, 0, 0]
    cache.publish(0, range(33), salt="B")
    assert cache.add_sequence(1, tokens=range(33), salt="B") == 32
    assert cache.stats().used_pages == 5
    np.testing.assert_array_equal(stored(cache, 1), kv[:, :, :32])


def test_key_collisions(rng):
    sizes = {"num_layers": 1, "num_qo_heads": 1, "num_kv_heads": 1, "head_dim": 8, "page_size": 2}
    options = {**sizes, "max_tokens": 64, "model_id": "ab", "_constant_prefix_hash": True}
    cache = _ffi.get("kvffi.cache.create")(options)
    publish(rng, cache, [1, 2, 3, 4], "c")
    publish(rng, cache, [5, 6], "c")
    assert reused(cache, [1, 2, 3, 4, 0], "c") == 4
    assert reused(cache, [1, 2 + 2**32, 3, 4, 0], "c") == 0
    assert reused(cache, [5, 6, 3, 4, 0], "c") == 2  # an equal page under another parent
    assert reused(cache, [3, 4, 0], "c") == 0
    cache.model_id = "a"
    assert reused(cache, [1, 2, 0], "bc") == reused(cache, [1, 2, 0], "c") == 0


def test_eviction_takes_old_tails_first_and_only_when_needed(rng):
    cache = make_cache(page_size=4, max_tokens=32)
    old, new = list(range(13)), list(range(100, 113))
    publish(rng, cache, new[:12])
    publish(rng, cache, old[:12])
    reused(cache, new)
    fill(rng, cache, 0, 8)
    assert cache.stats().evictions == 0
    fill(rng, cache, 0, 8)
    assert (cache.stats().evictions, reused(cache, old), reused(cache, new)) == (2, 4, 12)


def test_a_tail_published_under_older_pages_still_goes_first(rng):
    cache = make_cache(page_size=4, max_tokens=24)
    publish(rng, cache, range(8))
    publish(rng, cache, range(16))  # computed again, so its first two pages are not the cached ones
    fill(rng, cache, 0, 12)
    assert reused(cache, range(17)) == 12


@pytest.mark.parametrize("spare_pages", [0, 1])
def test_popping_into_a_published_page(rng, spare_pages):
    cache = make_cache(max_tokens=32 + 16 * spare_pages)
    kv = fill(rng, cache, 0, 32)
    cache.publish(0, range(32))
    cache.pop(0, 3)
    check_step(rng, cache, {0: kv[:, :, :29]}, [2])
    count = cache.add_sequence(1, tokens=range(33))
    assert count == 16 + 16 * spare_pages
    np.testing.assert_array_equal(stored(cache, 1), kv[:, :, :count])


def test_a_window_publishes_only_what_precedes_its_dropped_tokens(rng):
    cache = make_cache(page_size=4)
    cache.add_sequence(0)
    cache.enable_window(0, 16, sinks=6)
    fill(rng, cache, 0, 40)
    cache.publish(0, range(40))
    assert reused(cache, range(40)) == 4


@pytest.mark.parametrize("equal", [True, False], ids=["equal bytes", "other bytes"])
@pytest.mark.parametrize("survivor", [1, 2])
def test_a_prompt_that_two_publish_is_found_while_either_holds_it(rng, equal, survivor):
    cache, prompt = make_cache(max_tokens=480), range(161)
    contents = {1: fill(rng, cache, 1, 160)}
    contents[2] = contents[1] if equal else -contents[1]
    cache.add_sequence(2)
    cache.write(2, *contents[2])
    for seq in (1, 2):
        cache.publish(seq, prompt)
    assert cache.stats().used_pages == (10 if equal else 20)
    cache.remove_sequence(3 - survivor)
    fill(rng, cache, 9, 320)  # all the other pages
    assert cache.add_sequence(3, tokens=prompt) == 160
    for seq in (survivor, 3):
        np.testing.assert_array_equal(stored(cache, seq), contents[survivor])
