"""What a session calls on its workers."""

from __future__ import annotations

import os
import queue
import select
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import tvm  # noqa: F401  (registers Disco's runtime, and loads the plugin)
import tvm_ffi

from .collectives import transports
from .mpi import Mpi
from .transport import Flat, SharedMemory

_F = TypeVar("_F", bound=Callable[..., Any])


@dataclass
class Link:
    """What the workers in this process know of their session."""

    mail: list[list[queue.SimpleQueue[Flat | None]]] = field(default_factory=list)
    interface: str = "lo"
    lost: threading.Event = field(default_factory=threading.Event)
    dismissed: bool = False
    """Whether the controller has announced the end of the session."""


links: dict[str, Link] = {}
"""By session, in the controller's process. Any other process has one session, and `own_link`."""
own_link = Link()


def on_workers(function: _F) -> _F:
    """Register `function` as ``kvffi._disco.<its name>``, for sessions to call."""
    tvm_ffi.register_global_func(f"kvffi._disco.{function.__name__}", function, override=True)
    return function


def rank() -> int:
    """The calling worker's number."""
    return int(tvm_ffi.get_global_func("runtime.disco.worker_id")()[0])


@on_workers
def attach(session: str, size: int, group_size: int, timeout: float) -> str:
    """Give this worker its transport. Returns MPI's port on worker 0, if the others need it."""
    link = links.get(session, own_link)
    if link.mail:
        transports[threading.get_ident()] = SharedMemory(rank(), group_size, timeout, link.mail)
        return ""
    transport = Mpi(rank(), size, group_size, timeout, link.interface, link.lost)
    transports[threading.get_ident()] = transport
    return transport.port


@on_workers
def admit(port: str, newcomer: int) -> None:
    """One step of connecting the workers' processes."""
    transport = transports[threading.get_ident()]
    assert isinstance(transport, Mpi)
    transport.admit(port, newcomer)


@on_workers
def detach(session: str) -> None:
    """The session is about to end."""
    transports.pop(threading.get_ident(), None)
    links.get(session, own_link).dismissed = True


@on_workers
def world_size() -> int:
    """The number of workers, which TVM 0.26 does not tell."""
    transport = transports.get(threading.get_ident())
    if transport is None:
        raise ValueError("this thread is no worker of a kvffi.disco.Session")
    return transport.size


@on_workers
def abort() -> None:
    """Called by the function table on a worker whose call has failed."""
    if transport := transports.get(threading.get_ident()):
        transport.abort()


@on_workers
def reset() -> None:
    """Called by the function table on every worker after a call has failed on any."""
    if transport := transports.get(threading.get_ident()):
        transport.reset()


@on_workers
def import_module(name: str) -> None:
    """Import a module, so that the functions that it registers can be called."""
    __import__(name)


def _exit_with_controller(pipe: int) -> None:
    """A worker that is busy or waiting would otherwise outlive a controller that was killed."""
    watch = select.poll()
    watch.register(pipe, select.POLLHUP)
    watch.poll()
    os._exit(0)


def serve(worker: int, workers: int, stages: int, reader: int, writer: int) -> None:
    """Be one worker of a process session."""
    threading.Thread(target=_exit_with_controller, args=(reader,), daemon=True).start()
    tvm_ffi.get_global_func("runtime.disco.WorkerProcess")(worker, workers, stages, reader, writer)
    sys.stderr.flush()
    os._exit(0)
