"""A store that is full, slow or written by a process that dies stays useful."""

import contextlib
import multiprocessing
import os
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

import kvffi
from kvffi.stores import _ledger
from kvffi.stores._survey import survey
from layered import GEMMA, Model, text
from stores.prompts import CHUNK_BYTES, OwnStore, compute, hit, new_cache, prompt, publish
from valkey_server import ValkeyServer

LIMIT = 60 * CHUNK_BYTES
EVICTING = ("--maxmemory", "3500kb", "--maxmemory-policy", "allkeys-lru")


class Wrapper(OwnStore):
    """A user's store that passes its calls on."""

    def __init__(self, inner):
        self.get, self.put, self.exists, self.inner = inner.get, inner.put, inner.exists, inner


@pytest.fixture(params=["memory", "folder", "valkey", "own", "wrapped valkey"])
def small(request, tmp_path):
    """Has room for 50 to 110 chunks."""
    if request.param.endswith("valkey"):
        request.getfixturevalue("valkey_server")  # or it is skipped
        with ValkeyServer(*EVICTING) as server, kvffi.open_store(server.url) as store:
            yield store if request.param == "valkey" else Wrapper(store)
    elif request.param == "own":
        yield OwnStore(capacity=55)
    else:
        location = tmp_path if request.param == "folder" else "memory://"
        yield kvffi.open_store(location, max_bytes=LIMIT)


def test_only_heads_remain_over_any_history(small, rng):
    cache = new_cache()
    prefixes = kvffi.PrefixStore(cache.cache, small, timeout=60)
    for _ in range(50):
        number, length = int(rng.integers(10)), 32 * int(rng.integers(1, 40))
        cache.clear()
        if rng.integers(3):
            compute(cache, number, length, prefixes)
        else:  # a hit, on a head that the pool may have
            compute(cache, number, 32 * int(rng.integers(1, 5)))
            if prefixes.add_sequence(1, tokens=prompt(number, length)) > 128:
                prefixes.publish(1, prompt(number, 128)) if rng.integers(2) else None
    found = [[small.exists(str(k)) for k in prefixes._keys(prompt(n, 1280), "")] for n in range(10)]
    assert all(own == sorted(own, reverse=True) for own in found)
    assert 50 <= sum(map(sum, found)) < 200 and prefixes.stats().failures == 0


def test_a_hit_on_a_head_in_the_pool_keeps_that_head(small):
    publish(small, 1, 1280)
    cache = new_cache()
    compute(cache, 1, 320)
    assert kvffi.PrefixStore(cache.cache, small).add_sequence(1, tokens=prompt(1, 1280)) == 1280
    lengths, probe = [1280], kvffi.PrefixStore(cache.cache, small)._keys(prompt(1, 1280), "")
    for number in range(2, 30):
        publish(small, number, 128)
        if type(small) is OwnStore:
            lengths.append(32 * sum(key in small.entries for key in probe))
        else:
            found = survey(getattr(small, "inner", small)).models["m"]
            lengths.append(found.reachable_tokens - 128 * (number - 1))
        if lengths[-1] < 1280:
            break
    assert 640 < hit(small, 1, 1280) == lengths[-1] < 1280


def test_a_prefix_larger_than_the_store_leaves_its_head(small):
    stats = publish(small, 1, 6400)
    assert 1600 <= hit(small, 1, 6400) < 6400 and stats.failures == 0
    publish(small, 2, 320)
    assert hit(small, 2, 320) == 320 and hit(small, 1, 6400) >= 1200


@pytest.mark.parametrize("in_memory", [False, True])
def test_most_of_a_store_half_the_working_set_can_be_reached(tmp_path, rng, in_memory):
    store = kvffi.open_store("memory://" if in_memory else tmp_path, max_bytes=LIMIT)
    cache = new_cache(max_tokens=960)
    prefixes = kvffi.PrefixStore(cache.cache, store, spill=True, timeout=60)
    for number in rng.integers(8, size=40).tolist():
        prefixes.add_sequence(1, tokens=prompt(number, 480))
        cache.remove_sequence(1)
        compute(cache, number, 480)
        assert prefixes.flush()
    assert sum(hit(store, number, 480) for number in range(8)) // 32 * CHUNK_BYTES >= 0.8 * LIMIT


def test_eviction_cuts_freed_windows_back_to_a_checkpoint():
    store, model = kvffi.open_store("memory://", max_bytes=1 << 20), Model(GEMMA)
    prefixes = kvffi.PrefixStore(model.real, store)
    model.prefill(0, text(330), check=False)
    model.decode(0, 600, at_once=15)
    tokens, lengths = model.texts[0], []
    prefixes.publish(0, tokens)
    for number in range(1, 50):
        model.cache.clear()
        if length := model.add(0, tokens, prefixes):
            model.step({0: [1]})
        lengths.append(length)
        store.put(f"filler {number}", bytes(20_000), ttl=60)  # which is not evicted in its turn
    assert lengths == sorted(lengths, reverse=True) and lengths[0] == 928
    assert 320 in lengths and not set(lengths) & set(range(352, 640))


def test_a_server_is_kept_from_choosing_unless_others_fill_it(valkey_server):
    import valkey

    with ValkeyServer(*EVICTING) as server, valkey.Valkey("127.0.0.1", server.port) as client:
        for number in range(8):
            publish(server.url, number, 960)
        assert client.info("stats")["evicted_keys"] == 0 and hit(server.url, 0, 960) == 0
        client.flushall()
        for number in range(200):
            client.set(f"theirs {number}", bytes(CHUNK_BYTES))
        assert publish(server.url, 1, 640).stored_tokens == 640


def test_a_user_with_few_permissions_still_stores(valkey_server):
    user = ["--user", "me", "on", ">pw", "~kvffi:*", "+get", "+set", "+touch", "+del", "+getdel"]
    with ValkeyServer(*EVICTING, *user) as server:
        url = server.url.replace("//", "//me:pw@")
        assert publish(url, 1, 64).failures == 0 and hit(url, 1, 64) == 64


def test_a_disk_that_fills_keeps_a_head_and_recovers(tmp_path):
    script = """
import subprocess, sys, kvffi
from stores.prompts import hit, publish
subprocess.check_call(["mount", "-t", "tmpfs", "-o", "size=1m", "none", folder := sys.argv[1]])
stats = publish(folder, 1, 6400)
assert 1500 < hit(folder, 1, 6400) == stats.stored_tokens == 6400 - stats.tiers[0].dropped_tokens
publish(folder, 2, 320)
assert hit(folder, 2, 320) == 320 and hit(folder, 1, 6400) > 1100
try:
    kvffi.open_store(folder).put("too large", bytes(2 << 20))
except kvffi.StoreError as error:
    print(error, hit(folder, 2, 320))
"""
    if subprocess.run("unshare -rm true", shell=True, capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    command = ["unshare", "-rm", sys.executable, "-c", script, tmp_path]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.stdout.endswith("No space left on device 320\n"), done


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_killed_writers_leave_a_shorter_hit_never_a_wrong_one(store_location, rng):
    limit = {} if "://" in store_location else {"max_bytes": LIMIT}

    def write(first, started):
        cache = new_cache()
        store = kvffi.open_store(store_location, **limit)
        prefixes = kvffi.PrefixStore(cache.cache, store, spill=True)
        for number in range(first, first + 3):
            compute(cache, number, 1280)
            started.set()
            prefixes.flush()

    lengths, context = [], multiprocessing.get_context("fork")
    for first in range(0, 36, 3):
        writer = context.Process(target=write, args=(first, started := context.Event()))
        writer.start()
        assert started.wait(60)
        time.sleep(rng.uniform(0, 0.04))
        writer.kill()
        writer.join()
        lengths += [hit(store_location, number, 1280) for number in range(first, first + 3)]
    publish(store_location, 99, 1280)
    assert hit(store_location, 99, 1280) == 1280 and any(lengths)
    found = survey(kvffi.open_store(store_location)).models["m"]
    assert found.bytes == found.reachable_bytes <= limit.get("max_bytes", found.bytes)


@pytest.fixture
def scans(monkeypatch):
    """One item for each time that a folder is listed."""
    found, entry_files = [], _ledger.entry_files
    monkeypatch.setattr(_ledger, "entry_files", lambda path: found.append(1) or entry_files(path))
    return found


def test_expiry_and_eviction_list_no_folder(tmp_path, scans):
    store = kvffi.open_store(tmp_path, max_bytes=10_000)
    scans.clear()
    for i in range(300):
        kvffi.open_store(tmp_path).put(str(i), bytes(100))
        store.put(f"brief {i}", b"", ttl=1e-4)
        store.get(str(i // 2))
    time.sleep(0.001)
    assert store.exists("299") and not scans
    assert len(list(tmp_path.glob("*.kv"))) == 100 and not list(tmp_path.glob("*.ttl"))


def test_the_ledger_does_not_grow_with_what_has_gone(tmp_path):
    store = kvffi.open_store(tmp_path)
    for _ in range(2500):
        store.put("key", b"")
    assert (tmp_path / "kvffi.ledger").stat().st_size < 100_000


@pytest.mark.parametrize("kind", ["memory", "folder"])
def test_eviction_is_exact_lru(tmp_path, rng, kind):
    store = kvffi.open_store("memory://" if kind == "memory" else tmp_path, max_bytes=2000)
    model = {}
    for _ in range(1500):
        key, choice = str(rng.integers(40)), rng.integers(40)
        old = model.pop(key, None)
        if choice < 4:
            assert store.take(key) == old
        elif choice < 20:
            assert store.get(key) == old
            model.update({} if old is None else {key: old})
        else:
            model[key] = rng.bytes(rng.integers(1, 300))
            store.put(key, model[key])
            while sum(map(len, model.values())) > 2000:
                del model[next(iter(model))]
        if kind == "folder" and rng.integers(100) == 0:  # as an earlier release leaves it
            with open(tmp_path / "kvffi.ledger", "r+b") as ledger:
                os.pwrite(ledger.fileno(), b" ", 20)


def test_files_that_were_deleted_by_hand_free_their_room(tmp_path):
    store = kvffi.open_store(tmp_path, max_bytes=1000)
    for round_ in "ab":
        for path in tmp_path.glob("*.kv"):
            path.unlink()
        for i in range(10):
            store.put(f"{round_}{i}", bytes(100))
    assert all(store.exists(f"b{i}") for i in range(10))


def test_memory_keeps_what_awaits_collection_and_its_limit():
    store = kvffi.open_store("memory://", max_bytes=1000)
    store.put("request", bytes(600), ttl=60)
    store.put("prefix", b"old")
    with pytest.raises(kvffi.StoreError, match="600 await collection"):
        store.put("prefix", bytes(500))
    assert store.get("prefix") == b"old" and not kvffi.open_store("memory://").exists("prefix")
    with pytest.raises(ValueError, match="size limit"):
        kvffi.open_store("memory://", max_bytes=0)


def test_a_folder_has_the_limit_that_it_was_last_opened_with(tmp_path):
    earlier = kvffi.open_store(tmp_path, max_bytes=100)
    earlier.put("a", bytes(100))
    kvffi.open_store(tmp_path, max_bytes=300)  # and never used
    earlier.put("b", bytes(100))
    kvffi.open_store(tmp_path).put("c", bytes(100))
    assert all(map(earlier.exists, "abc"))


def test_a_slow_but_steady_link_is_no_timeout(valkey_server):
    def relay(source, target, pause):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                target.sendall(data)
                time.sleep(pause)

    def serve():
        with listener.accept()[0] as client, socket.create_connection(address) as server:
            threading.Thread(target=relay, args=(server, client, 0), daemon=True).start()
            relay(client, server, 0.01)

    address, data = ("127.0.0.1", valkey_server.port), os.urandom(10 << 20)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        threading.Thread(target=serve, daemon=True).start()
        url = f"valkey://127.0.0.1:{listener.getsockname()[1]}"
        with kvffi.open_store(url, timeout=0.5) as store:
            assert store.put("key", data) and store.get("key") == data  # which takes 1.6 s or more
