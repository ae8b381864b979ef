"""What a hand-off says of its prompt: the tokens' ids, and the images' spans."""

import numpy as np
import pytest

import kvffi
from kvffi import Layer
from kvffi._ffi import get
from kvffi._sequences import describe
from kvffi.transfer._protocol import Upload
from layered import Model, text

KEY, HEAD = kvffi.RequestKey(1), kvffi.PrefixKey(1)
PROMPT, START = text(100), 50


@pytest.fixture
def transfer(tmp_path):
    return kvffi.Transfer(tmp_path, manager=kvffi.KvCacheManager())


def send(transfer, model, start=0):
    with transfer.send(KEY, model.real, 0, length=model.cache.length(0), start=start):
        pass


def changed_at(index):
    return [token + (i == index) for i, token in enumerate(PROMPT)]


def compute(model, seq, prompt):
    model.add(seq)
    model.step({seq: prompt}, check=False)


# The ways in which a cache comes to have a sequence 0, and to know its ids.


def added(model, prompt, folder):
    model.prefill(0, prompt, check=False)


def added_and_undone(model, prompt, folder):
    model.add(0, prompt)
    with pytest.raises(ZeroDivisionError), model.cache.forward([0], [9]):
        raise ZeroDivisionError
    model.step({0: prompt}, check=False)


def published(model, prompt, folder):
    compute(model, 0, prompt)
    model.cache.publish(0, prompt)


def forked(model, prompt, folder):
    model.prefill(1, prompt, check=False)
    model.fork(1, 0)


def forked_before_publishing(model, prompt, folder):
    compute(model, 1, prompt)
    model.fork(1, 0)
    model.cache.publish(1, prompt)


def loaded(model, prompt, folder):
    compute(other := Model([Layer()]), 0, prompt)
    other.cache.save(0, folder / "file", tokens=prompt, durable=False)
    model.cache.load(0, folder / "file")


def pulled(model, prompt, folder):
    transfer = kvffi.Transfer(folder / "earlier", manager=kvffi.KvCacheManager())
    added(other := Model([Layer()]), prompt, folder)
    send(transfer, other)
    transfer.pull(KEY, cache=model.real)
    transfer.manager.fork_sequence(KEY, 0)


WAYS = [added, added_and_undone, published, forked, forked_before_publishing, loaded, pulled]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("index", [0, START - 1])
def test_another_prompts_head_is_refused(way, index, transfer, tmp_path):
    sender, wrong, right = (Model([Layer()]) for _ in range(3))
    way(sender, PROMPT, tmp_path)
    way(wrong, changed_at(index), tmp_path)
    way(right, changed_at(START), tmp_path)  # what follows the head does not count
    send(transfer, sender, START)
    wrong.cache.fork_sequence(0, 9)
    used = wrong.cache.stats().used_pages
    transfer.manager.bind_sequence(HEAD, wrong.real, 0)
    for prefix in (0, HEAD):
        with pytest.raises(ValueError, match=f"another prompt.* at token {index};"):
            transfer.pull(KEY, cache=wrong.real, prefix=prefix)
    assert KEY not in transfer.manager and wrong.cache.stats().used_pages == used

    transfer.pull(KEY, cache=right.real, prefix=0)
    transfer.manager.fork_sequence(KEY, 5)
    right.texts[5] = list(PROMPT)
    right.step({5: [1]})


@pytest.mark.parametrize("side", [0, 1], ids=["sender", "receiver"])
def test_only_the_ids_that_both_know_are_compared(side, transfer):
    """One side has replaced tokens after a pop, so its first prompt no longer describes them."""
    sender, receiver = models = Model([Layer()]), Model([Layer()])
    models[1 - side].prefill(0, PROMPT, check=False)
    models[side].prefill(0, changed_at(30), check=False)
    models[side].pop(0, 70)
    models[side].step({0: PROMPT[30:]}, check=False)
    send(transfer, sender, START)
    transfer.pull(KEY, cache=receiver.real, prefix=0)
    transfer.manager.fork_sequence(KEY, 5)
    receiver.texts[5] = list(PROMPT)
    receiver.step({5: [1]})


@pytest.mark.parametrize("kept", [0, 30])
def test_the_ids_are_those_of_the_end_of_the_send(kept, transfer):
    sender, receiver = Model([Layer()]), Model([Layer()])
    sender.prefill(0, changed_at(40), check=False)
    receiver.prefill(0, PROMPT, check=False)
    with transfer.send(KEY, sender.real, 0, length=100, start=START):
        sender.pop(0, 100 - kept)
        sender.step({0: PROMPT[kept:]}, check=False)
    transfer.pull(KEY, cache=receiver.real, prefix=0)
    assert transfer.manager.fork_sequence(KEY, 5) == 100

    with transfer.send(HEAD, sender.real, 0, length=100, start=START):
        sender.cache.publish(0, PROMPT)
    receiver.prefill(1, changed_at(40), check=False)
    with pytest.raises(ValueError, match="at token 40;"):
        transfer.pull(HEAD, cache=receiver.real, prefix=1)


def test_tvms_disaggregation_functions_compare_them_too(tmp_path):
    sender, receiver = Model([Layer()]), Model([Layer()])
    for rank, (model, prompt) in enumerate([(sender, PROMPT), (receiver, changed_at(7))]):
        kvffi.Transfer(tmp_path).attach(model.real, rank=rank)
        model.add(0, prompt)
        model.step({0: prompt[:START]}, check=False)
    positions = get("kvffi._builtin.kv_cache_disagg_prepare_recv")(receiver.real, 0, 50)
    get("kvffi._builtin.kv_cache_disagg_mark_send")(sender.real, 0, START, positions, 1)
    sender.step({0: PROMPT[START:]}, check=False)
    with pytest.raises(ValueError, match="at token 7;"), receiver.cache.forward([0], [1]):
        pass


@pytest.mark.parametrize("layer", [Layer(window=64), Layer(chunk=64)], ids=["window", "chunk"])
@pytest.mark.parametrize("start", [0, 220])
@pytest.mark.parametrize("spans", [[], [(10, 200), (230, 260), (260, 290), (700, 790)]], ids=len)
def test_spans_arrive_though_every_layer_has_freed_them(layer, start, spans, transfer):
    sender, receiver, prompt = Model([layer]), Model([layer]), text(800)
    sender.prefill(0, prompt, spans=spans, check=False)
    receiver.prefill(9, prompt[:220], spans=spans[:1], check=False)
    send(transfer, sender, start)
    transfer.pull(KEY, cache=receiver.real, prefix=9)
    transfer.manager.fork_sequence(KEY, 0)
    assert describe(receiver.real, 0).spans == spans
    receiver.cache.publish(0, prompt)
    assert receiver.add(1, [*prompt, 0]) == 800


def test_spans_that_do_not_fit_are_damage(transfer, monkeypatch):
    finish, spans = Upload.finish, {"bidirectional": np.array([10, 900])}
    monkeypatch.setattr(Upload, "finish", lambda self, tensors: finish(self, tensors | spans))
    compute(sender := Model([Layer(window=64)]), 0, text(800))
    send(transfer, sender)
    with pytest.raises(kvffi.SnapshotError, match="spans do not fit"):
        transfer.pull(KEY, cache=Model([Layer(window=64)]).real)


@pytest.mark.parametrize(("layers", "hit"), [([], 0), ([Layer()], 800)], ids=["none", "one"])
def test_a_sender_that_lists_no_spans(layers, hit, transfer, monkeypatch, caplog):
    """As release 0.2.0. Unless a layer keeps all its tokens, it may have skipped an image."""
    finish = Upload.finish
    monkeypatch.setattr(Upload, "finish", lambda self, tensors: finish(self, {}))
    sender, receiver = (Model([Layer(window=64), *layers]) for _ in range(2))
    sender.prefill(0, prompt := text(800), spans=[(10, 200)], check=False)
    send(transfer, sender)
    transfer.pull(KEY, cache=receiver.real)
    transfer.manager.fork_sequence(KEY, 0)
    receiver.texts[0] = list(prompt)
    receiver.step({0: [1]})
    receiver.cache.publish(0, prompt)
    assert receiver.add(1, [*prompt, 0]) == hit
    assert ("upgrade the sender" in caplog.text) == (hit == 0)
