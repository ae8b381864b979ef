"""A folder's limit, its upkeep, and writers that fail."""

import fcntl
import multiprocessing
import os
import resource
import time

import pytest

import kvffi


def entry_bytes(folder):
    return sum(path.stat().st_size for path in folder.iterdir() if path.name != "kvffi.ledger")


def test_the_least_recently_used_go_first(tmp_path):
    store = kvffi.open_store(tmp_path, max_bytes=1000)
    for i in range(10):
        store.put(str(i), bytes(100))
    assert store.get("0") and store.exists("1")
    kvffi.open_store(tmp_path).put("new", bytes(100))  # the folder remembers its limit
    assert [i for i in range(10) if not store.exists(str(i))] == [2]
    assert entry_bytes(tmp_path) == 1000


def test_the_limit_holds_over_any_history(tmp_path, rng):
    store = kvffi.open_store(tmp_path, max_bytes=2000)
    for _ in range(400):
        key, choice = str(rng.integers(30)), rng.integers(10)
        if choice < 2:
            store.take(key) if choice else store.delete(key)
        elif choice == 2:
            (tmp_path / "kvffi.ledger").write_bytes(rng.bytes(rng.integers(100)))
        else:
            data = rng.bytes(rng.integers(300))
            store.put(key, data)
            assert store.get(key) == data
        assert entry_bytes(tmp_path) <= 2000


def test_what_awaits_collection_is_not_evicted(tmp_path):
    store = kvffi.open_store(tmp_path, max_bytes=1000)
    store.put("request", bytes(600), ttl=60)
    store.put("prefix", bytes(100))
    with pytest.raises(kvffi.StoreError, match="600 await collection"):
        store.put("other", bytes(500), ttl=60)
    assert store.exists("request") and store.exists("prefix")


def test_any_call_clears_what_has_expired(tmp_path):
    kvffi.open_store(tmp_path).put("request", b"x", ttl=0.01)
    time.sleep(0.02)
    assert not kvffi.open_store(tmp_path).exists("another")
    assert entry_bytes(tmp_path) == 0


def test_files_are_private_and_others_are_left_alone(tmp_path):
    folder = tmp_path / "new" / "store"
    store = kvffi.open_store(folder, max_bytes=100)
    assert store.get("a") is None and not folder.exists()
    store.put("a", bytes(100))
    assert {path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir())} == {0}
    (folder / "notes.kv").write_bytes(bytes(500))
    store.put("b", bytes(100))
    assert (folder / "notes.kv").exists() and not store.exists("a")


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_killed_writer_leaves_the_old_entry_or_the_new(tmp_path, rng):
    store, versions = kvffi.open_store(tmp_path), [b"a" * 2_000_000, b"b" * 3_000_000]
    store.put("key", versions[0])

    def write(started):
        os.write(started, b"!")
        while True:
            for data in versions:
                store.put("key", data)

    for _ in range(12):
        ours, theirs = os.pipe()
        writer = multiprocessing.get_context("fork").Process(target=write, args=(theirs,))
        writer.start()
        os.close(theirs)
        os.read(ours, 1)
        os.close(ours)
        time.sleep(rng.uniform(0, 0.02))
        writer.kill()
        writer.join()
        assert store.get("key") in versions
    assert store.delete("key") and entry_bytes(tmp_path) == 0


def test_a_full_disk_leaves_the_old_entry(tmp_path):
    store, limits = kvffi.open_store(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    store.put("key", b"old")
    with pytest.raises(kvffi.StoreError, match="File too large"):
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
            store.put("key", bytes(2000))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (store.get("key"), entry_bytes(tmp_path)) == (b"old", 3)


def test_a_stuck_writer_stops_only_other_writers(tmp_path):
    store = kvffi.open_store(tmp_path, timeout=0.05)
    store.put("key", b"x")
    with open(tmp_path / "kvffi.ledger") as ledger:
        fcntl.flock(ledger, fcntl.LOCK_EX)
        assert store.get("key") == b"x"
        with pytest.raises(kvffi.StoreError, match="another writer"):
            store.put("key", b"y")


def test_a_file_is_no_store(tmp_path):
    (tmp_path / "\x1b[2J").touch()
    store = kvffi.open_store(tmp_path / "\x1b[2J")
    for call in (lambda: store.get("key"), lambda: store.put("key", b"")):
        with pytest.raises(kvffi.StoreError, match=r"\\x1b\[2J': it is not a folder"):
            call()


@pytest.mark.parametrize("ttl", [None, 60])
def test_a_replaced_entry_makes_room_for_its_successor(tmp_path, ttl):
    store = kvffi.open_store(tmp_path, max_bytes=1000)
    store.put("neighbour", bytes(300))
    for data in (b"a" * 600, b"b" * 700):
        store.put("key", data, ttl=ttl)
    assert store.get("key") == data and store.exists("neighbour")
