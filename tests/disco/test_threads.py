"""Sessions beside other threads, sessions, sockets and processes."""

import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from disco.sessions import free_port, opened
from kvffi.disco import Session, ShardedCache, sockets


def sharded(session):
    session.import_module("disco.on_workers")
    return ShardedCache(session, session.call("tests.new_cache"))


def test_threads_take_turns(session):
    cache = sharded(session)

    def work(seq):
        cache.add_sequence(seq)
        for step in range(1, 30):
            with cache.forward([seq], [seq]):
                session.gather("tests.show", session.call("tests.numbers", 2, "float32"))
            assert cache.length(seq) == step * seq

    def ask():
        for count in range(1, 60):
            shown = session.gather("tests.show", session.call("tests.numbers", count, "float32"))
            assert shown[0].count(",") == count - 1

    with ThreadPoolExecutor(3) as pool:
        for job in [pool.submit(work, 1), pool.submit(work, 2), pool.submit(ask)]:
            job.result()
    with cache.forward([1], [1]), pytest.raises(RuntimeError, match="already has"):
        cache.forward([2], [1]).__enter__()
    assert cache.length(1) == 30


def test_another_sessions_reference_is_refused():
    with Session(shards=2) as first, Session(shards=2) as second:
        first.import_module("disco.on_workers")
        with pytest.raises(ValueError, match="another session"):
            second.call("tests.show", first.call("tests.numbers", 2, "float32"))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_closing_does_not_wait_for_a_forked_child():
    waiting, release = os.pipe()
    with opened("process", shards=2):
        if (child := os.fork()) == 0:
            os.read(waiting, 1)
            os._exit(0)
    os.write(release, b".")
    assert os.waitpid(child, 0)[1] == 0
    os.close(waiting), os.close(release)


def test_waiting_for_a_controller_leaves_the_hosts_listeners_open(monkeypatch):
    monkeypatch.setattr(sockets.tvm_ffi, "register_global_func", lambda *_, **__: None)
    servers, port = [], free_port()
    later = threading.Timer(0.1, lambda: servers.append(socket.create_server(("127.0.0.1", 0))))
    later.start()
    with pytest.raises(TimeoutError):
        sockets._connect(("127.0.0.1", port), 1)
    with servers[0] as server:
        assert server.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
