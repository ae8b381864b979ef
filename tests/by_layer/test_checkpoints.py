"""Prefix reuse with window layers and bidirectional spans, in memory and through a store."""

import pytest

import kvffi
from kvffi import Layer
from layered import GEMMA, MIXED, Model, text

DOCUMENT = text(900)


@pytest.fixture(params=["memory", "store"])
def reuse(request, tmp_path):
    """Publishes a sequence, ends it, and returns the model and the object to add a prompt to."""

    def publish(model, seq, **options):
        through = model.cache
        if request.param == "store":
            through = kvffi.PrefixStore(model.real, tmp_path)
        through.publish(seq, model.texts[seq])
        model.cache.remove_sequence(seq)
        if request.param == "store":
            model.cache.clear()
        return through

    return publish


@pytest.mark.parametrize(
    "options", [{}, {"kv_dtype": "q8"}, {"page_size": 5}, {"page_size": 64}], ids=str
)
@pytest.mark.parametrize("layers", [GEMMA, MIXED], ids=["windows", "mixed"])
def test_a_second_turn_and_a_second_question_hit(reuse, layers, options):
    model = Model(layers, **options)
    model.prefill(0, DOCUMENT + text(60, 1), check=False)
    model.decode(0, 1000)
    chat, through = list(model.texts[0]), reuse(model, 0)
    assert model.prefill(1, DOCUMENT + text(20, 2), through) >= 896
    assert model.prefill(2, chat + text(20, 3), through) >= 1920
    assert 896 <= model.prefill(3, chat[:1400], through) <= 1000  # the nearest checkpoint
    assert model.prefill(4, chat[:300], through) == 0
    model.pop(2, 200)
    model.step({2: [1]})


def test_the_prompts_end_is_found_without_its_tokens(reuse):
    model = Model(GEMMA)
    model.add(0)
    for start in range(0, 900, 300):
        model.step({0: DOCUMENT[start : start + 300]}, check=False)
    model.decode(0, 600)
    model.step({0: text(100)}, check=False)
    model.fork(0, 1), model.cache.remove_sequence(0)
    model.decode(1, 600)
    assert model.prefill(2, [*DOCUMENT, 1], reuse(model, 1)) == 896


def test_where_two_prompts_part_becomes_a_checkpoint(reuse):
    model, hits, through = Model(GEMMA, max_tokens=8192), [], None
    for seq in range(3):
        hits.append(model.prefill(seq, DOCUMENT + text(500, seq + 1), through, check=seq == 2))
        through = reuse(model, seq)
    assert hits == [0, 0, 896]


def test_a_publish_that_waits_for_its_store_holds_no_checkpoint(tmp_path):
    model, store, used = Model(GEMMA, max_tokens=8192), kvffi.open_store(tmp_path), set()
    model.prefill(0, DOCUMENT, check=False)
    model.decode(0, 600)
    before, put = model.cache.stats().window_used_bytes, store.put
    store.put = lambda *a, **k: (used.add(model.cache.stats().window_used_bytes), put(*a, **k))
    kvffi.PrefixStore(model.real, store).publish(0, model.texts[0])
    assert min(used) == before  # more only while the next entry is being copied


def test_checkpoints_give_way_to_a_full_pool():
    model = Model(GEMMA, window_tokens=528)
    model.add(0, DOCUMENT[:400])
    model.step({0: DOCUMENT[:400]})
    model.decode(0, 600)
    model.cache.publish(0, model.texts[0])
    assert model.cache.stats().evictions > 0
    assert model.add(1, [*DOCUMENT[:400], 1]) == 400  # its head went first
    model.cache.remove_sequence(1)
    model.step({0: text(200)}), model.cache.remove_sequence(0)
    assert model.prefill(2, [*DOCUMENT[:400], 1]) == 0


def test_an_unpublished_checkpoint_goes_with_its_sequence():
    model = Model(GEMMA)
    model.prefill(0, DOCUMENT, check=False)
    model.decode(0, 500)
    assert model.cache.stats().window_cached_bytes > 0
    model.cache.remove_sequence(0)
    assert model.cache.stats().window_cached_bytes == 0


@pytest.mark.parametrize("layers", [[Layer()], GEMMA], ids=["plain", "windows"])
def test_a_hit_never_ends_inside_a_span(reuse, layers):
    model, prompt = Model(layers), text(200)
    model.prefill(0, prompt, spans=[(70, 150)])
    through = reuse(model, 0)
    assert [model.add(n, prompt[:n], through) for n in (100, 155, 161, 200)] == [64, 64, 160, 192]
    model.step({161: [1]})


def test_pages_inside_a_span_are_not_shared_with_another_image(reuse):
    """Their keys depend on the span's later tokens, which these marks stand for."""
    model, images = Model([Layer()]), [text(100) + text(100, seed) for seed in (1, 2)]
    for seq, prompt in enumerate(images):
        model.add(seq), model.texts[seq].extend(prompt)
        with model.cache.forward([seq], [200], bidirectional=[(40, 150)]):
            model.cache.append(0, *model.rows(0, [seq] * 200, 0)[1:])
        through = reuse(model, seq)
    for seq, prompt in enumerate(images):
        assert model.add(seq, prompt, through) == 192
        k = model.cache.read(seq, start=48, layer=0)[0]
        model.check(k, model.rows(0, [seq] * 144, 0)[1].astype(float))


@pytest.mark.parametrize("after_a_hit", [False, True])
def test_what_is_left_of_a_cut_span_is_not_published(after_a_hit):
    model, prompt = Model([Layer()]), text(200)
    model.prefill(0, prompt, spans=[(70, 150)])
    if after_a_hit:
        model.cache.publish(0, prompt), model.cache.remove_sequence(0), model.add(0, prompt)
    model.fork(0, 1, 140)
    model.step({1: text(60, 1)})
    model.cache.publish(1, model.texts[1], salt="other")
    assert model.cache.add_sequence(2, tokens=model.texts[1], salt="other") == 64


@pytest.mark.parametrize("lost", range(0, 24, 3))
def test_a_store_that_lost_an_entry_gives_a_shorter_hit(tmp_path, lost):
    model, prompt = Model(GEMMA), text(420)
    model.prefill(0, prompt, spans=[(330, 400)], check=False)
    prefixes = kvffi.PrefixStore(model.real, tmp_path)
    prefixes.publish(0, prompt)
    model.cache.clear()
    entry = sorted(tmp_path.glob("*.kv"))[lost]
    entry.write_bytes(entry.read_bytes()[:-1]) if lost % 2 else entry.unlink()
    assert not 330 < model.prefill(1, prompt, prefixes) < 400


@pytest.mark.parametrize("start", [600, 607, 615, 625])
def test_a_hit_falls_back_to_before_an_image_at_the_documents_end(reuse, start):
    model, document = Model(GEMMA), text(start + 258)
    model.prefill(0, document + text(30, 1), spans=[(start, start + 256)], check=False)
    model.decode(0, 600, at_once=10)
    assert model.add(1, document + text(30, 2), reuse(model, 0)) > start - 32
    model.step({1: [1]})


@pytest.mark.parametrize("length", [865, 880, 895])
def test_the_whole_margin_hits_at_any_alignment(reuse, length):
    model = Model(GEMMA)
    model.prefill(0, DOCUMENT[:length] + text(256, 1), check=False)
    assert model.prefill(1, DOCUMENT[:length] + text(9, 2), reuse(model, 0)) > length - 32


def test_equal_window_pages_are_shared_as_the_others_are():
    model = Model([Layer(window=1024), Layer()], max_tokens=1200)
    for seq in range(5):
        model.add(seq), model.step({seq: DOCUMENT[:512]}, check=False)
        model.cache.publish(seq, DOCUMENT)
    model.step({0: [1], 4: [2]})
