"""What every store promises, in memory, on a folder and on a real server."""

import subprocess
import sys
import time

import numpy as np
import pytest

import kvffi


def run_together(code, location, count):
    """Runs `code` with `store` and `me` in several processes at once, and returns their output."""
    start = "import sys, kvffi; store, me = kvffi.open_store(sys.argv[1]), sys.argv[2]\n"
    script = f"{start}print(flush=True); input()\n{code}"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, "-c", script, location]
    processes = [subprocess.Popen([*command, str(i)], **pipes) for i in range(count)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        print(file=process.stdin, flush=True)
    outputs = [process.communicate()[0] for process in processes]
    assert [process.returncode for process in processes] == [0] * count
    return outputs


def test_entries_come_and_go(any_store):
    assert (any_store.get("a"), any_store.take("a")) == (None, None)
    assert (any_store.exists("a"), any_store.delete("a")) == (False, False)
    assert any_store.put("a", b"one")
    assert not any_store.put("a", b"two", replace=False)
    assert any_store.exists("a") and any_store.get("a") == b"one"
    assert any_store.put("a", b"", ttl=60)
    assert (any_store.take("a"), any_store.take("a")) == (b"", None)
    assert any_store.put("a", b"three", replace=False)
    assert any_store.delete("a") and not any_store.exists("a")


def test_any_buffer_is_stored_as_its_bytes(any_store, rng):
    array = rng.standard_normal((300, 1000)).astype(np.float32)
    for data in (memoryview(array), bytearray(array.tobytes())):
        any_store.put("a", data)
        assert any_store.get("a") == array.tobytes()


def test_keys_are_only_text(any_store, tmp_path):
    keys = ["", "../up", "/", "a b\r\nFLUSHALL", "\0", "*", "é", "É", "\udcff", "x" * 5000]
    for i, key in enumerate(keys):
        any_store.put(key, bytes([i]))
    assert [any_store.get(key) for key in keys] == [bytes([i]) for i in range(len(keys))]
    assert {path.name for path in tmp_path.iterdir()} <= {"store"}


def test_expiry(any_store):
    for key in "abcde":
        any_store.put(key, b"x", ttl=0.05)
    any_store.put("e", b"kept")
    any_store.put("f", b"old")
    any_store.put("f", b"x", ttl=0.05)
    any_store.put("g", b"later", ttl=60)
    time.sleep(0.1)
    assert (any_store.get("a"), any_store.take("b"), any_store.exists("c")) == (None, None, False)
    assert any_store.put("d", b"again", replace=False)
    assert [any_store.get(key) for key in "defg"] == [b"again", b"kept", None, b"later"]


@pytest.mark.parametrize("ttl", [0, -1, float("nan"), float("inf")])
def test_bad_expiry(tmp_path, ttl):
    with pytest.raises(ValueError, match="ttl"):
        kvffi.open_store(tmp_path).put("a", b"", ttl=ttl)


def test_racing_processes(store, store_location):
    """Each take and each claim has one winner, and a contested entry is never a mixture."""
    for i in range(150):
        store.put(f"job {i}", b"x", ttl=60)
    code = """
for i in range(150):
    if store.take(f"job {i}"): print("took", i)
    if store.put(f"claim {i}", b"", ttl=60, replace=False): print("claimed", i)
    store.put("shared", me.encode() * 200_000)
    assert store.get("shared") in (b"0" * 200_000, b"1" * 200_000)
"""
    lines = "".join(run_together(code, store_location, 2)).splitlines()
    assert sorted(lines) == sorted(f"{how} {i}" for how in ("took", "claimed") for i in range(150))


def test_a_server_that_is_silent_dies_and_returns(valkey_server):
    with kvffi.open_store(valkey_server.url, timeout=0.2) as store:
        store.put("a", b"x")
        valkey_server.pause()
        with pytest.raises(kvffi.StoreError, match="Timeout"):
            store.get("a")
        valkey_server.kill()
        with pytest.raises(kvffi.StoreError, match=valkey_server.url):
            store.put("a", b"y")
        valkey_server.start()
        assert store.get("a") is None
