"""A store follows its server through a failover, and leaves nothing of what has expired."""

import socket
import time

import pytest

import kvffi
from kvffi.stores import _valkey
from stores.prompts import hit, publish
from stores.test_pressure import EVICTING
from valkey_server import ValkeyServer
from waiting import eventually

valkey = pytest.importorskip("valkey")
pytestmark = pytest.mark.usefixtures("valkey_server")

RANKS = b"kvffi:\xffranks"


@pytest.fixture
def failover(tmp_path_factory):
    """A store, and a function that demotes its server. A link stands for a name in DNS."""
    old, new, primary = (tmp_path_factory.mktemp("s") / "s" for _ in range(3))
    primary.symlink_to(old)

    def demote(*settings):
        with valkey.Valkey(unix_socket_path=str(old)) as client:
            client.replicaof(*silent.getsockname())
            settings and client.config_set(*settings)
        primary.unlink(), primary.symlink_to(new)
        with kvffi.open_store(f"unix://{new}") as successor:
            successor.put("key", b"new")

    with (
        ValkeyServer("--unixsocket", old, *EVICTING),
        ValkeyServer("--unixsocket", new, *EVICTING),
        socket.create_server(("127.0.0.1", 0)) as silent,
        kvffi.open_store(f"unix://{primary}") as store,
    ):
        store.put("key", b"old")
        yield store, demote


@pytest.mark.parametrize("call", ["put", "take", "delete", "publish"])
def test_the_first_write_after_a_failover_reaches_the_new_server(failover, call):
    store, demote = failover
    demote()
    if call == "publish":
        assert publish(store, 1, 64).failures == 0 and hit(store, 1, 64) == 64
    elif call == "put":
        assert not store.put("key", b"x", replace=False) and store.get("key") == b"new"
    else:
        assert getattr(store, call)("key") in (b"new", True) and not store.exists("key")


def test_a_reader_leaves_a_replica_that_refuses_it(failover):
    store, demote = failover
    demote("replica-serve-stale-data", "no")
    assert store.exists("key") and store.get("key") == b"new"


def test_a_reader_that_is_not_refused_follows_in_time(failover, monkeypatch):
    store, demote = failover
    demote()
    assert store.get("key") == b"old"
    monkeypatch.setattr(_valkey, "_CONNECTION_SECONDS", 0)
    assert store.get("key") == b"new"


@pytest.fixture
def evicting():
    with ValkeyServer(*EVICTING) as server, valkey.Valkey("127.0.0.1", server.port) as client:
        yield server.url, client


def test_nothing_is_left_once_all_has_expired(evicting):
    url, client = evicting
    assert publish(url, 1, 320, ttl=0.3).stored_tokens == 320
    eventually(lambda: not client.keys(), 30)


def test_expired_ranks_go_while_lasting_ones_stay(evicting):
    url, client = evicting
    publish(url, 1, 64), publish(url, 2, 320, ttl=0.2), publish(url, 3, 96, ttl=600)
    time.sleep(0.25)
    publish(url, 4, 32)
    assert set(client.zrange(RANKS, 0, -1)) == set(client.keys("kvffi:prefix:*"))
    assert client.zcard(RANKS) == 6 and client.ttl(RANKS) == -1


def test_a_rank_that_a_hit_restores_expires_with_its_entry(evicting):
    url, client = evicting
    publish(url, 1, 64, ttl=600)
    client.delete(*client.keys(b"kvffi:\xff*"))
    assert hit(url, 1, 64) == 64 and client.zcard(RANKS) == 2 and 0 < client.ttl(RANKS) <= 600


def test_entries_that_expire_are_still_evicted_tail_first_under_an_acl():
    rights = ["+get", "+set", "+touch", "+del", "+getdel", "+info", "+memory|usage", "+@sortedset"]
    with ValkeyServer(*EVICTING, "--user", "me", "on", ">pw", "~kvffi:*", *rights) as server:
        url = server.url.replace("//", "//me:pw@")
        assert not any(publish(url, number, 960, ttl=600).failures for number in range(6))
        with valkey.Valkey("127.0.0.1", server.port) as client:
            assert client.info("stats")["evicted_keys"] == 0
        assert (hit(url, 0, 960), hit(url, 5, 960)) == (0, 960)
