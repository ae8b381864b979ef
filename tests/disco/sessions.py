"""Sessions for tests, all on loopback."""

import contextlib
import json
import socket

import pytest

from kvffi.disco import Session
from processes import python


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def command(*arguments):
    """A running `kvffi`, which is killed if it outlives the block."""
    return python("-m", "kvffi", *arguments)


@contextlib.contextmanager
def opened(kind, *, shards=1, stages=1):
    """A session, and the processes of its other workers."""
    if kind != "threaded":
        pytest.importorskip("mpi4py")
    port = free_port() if kind == "socket" else None
    with contextlib.ExitStack() as stack:
        count = shards * stages - 1 if port else 0
        processes = [stack.enter_context(command("worker", port)) for _ in range(count)]
        with Session(shards=shards, stages=stages, kind=kind, address=port, timeout=90) as session:
            yield session, session._peers._children if kind == "process" else processes


def values(session, tensor):
    """What each worker's tensor holds, as nested lists."""
    return [json.loads(reply)["values"] for reply in session.gather("tests.show", tensor)]
