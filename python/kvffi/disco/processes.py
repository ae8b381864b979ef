"""The worker processes of a session on this machine."""

from __future__ import annotations

import os
import subprocess
import sys
import uuid
from typing import Any

import tvm_ffi

_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[6:]; from kvffi.disco.worker import serve; "
    "serve(*map(int, sys.argv[1:6]))"
)


class Processes:
    """Stands in for TVM's process pool, which needs psutil and cannot survive a dead worker."""

    def __init__(self, workers: int, stages: int) -> None:
        self._workers, self._stages = workers, stages
        self._children: list[subprocess.Popen[bytes]] = []
        self._requests: list[int] = []
        self._pipes: list[int] = []
        self.channels: list[int] = []
        """Descriptors that hang up when a worker dies."""

    def open(self) -> Any:
        """Start the processes, and return Disco's session."""
        name = f"kvffi._process_pool.{uuid.uuid4().hex}"
        tvm_ffi.register_global_func(name, lambda *_: self._pool)
        try:
            create = tvm_ffi.get_global_func("runtime.disco.SessionProcess")
            return create(self._workers, self._stages, name, "")
        finally:
            tvm_ffi.remove_global_func(name)

    def _pool(self, worker: int) -> tvm_ffi.Shape | None:
        if worker == 0:  # Disco's session is being destroyed, and will write no more
            self.stop()
            while self._pipes:
                os.close(self._pipes.pop())
            return None
        replies, their_replies = os.pipe()
        # We keep their end open too: Disco writes from a destructor, where an error would abort.
        their_requests, requests = os.pipe()
        self._pipes += [replies, their_requests, requests]
        self._requests.append(requests)
        self.channels.append(replies)
        numbers = (worker, self._workers, self._stages, their_requests, their_replies)
        try:
            child = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, *map(str, numbers), *sys.path],
                stdin=subprocess.DEVNULL,
                pass_fds=(their_requests, their_replies),
                start_new_session=True,  # Ctrl-C is for the controller to handle
            )
        finally:
            os.close(their_replies)
        self._children.append(child)
        return tvm_ffi.Shape((replies, requests))

    def stop(self) -> None:
        """End every process, and let whatever Disco still writes vanish."""
        with open(os.devnull, "wb") as nowhere:
            while self._requests:
                os.dup2(nowhere.fileno(), self._requests.pop(), inheritable=False)
        for child in self._children:
            child.kill()
            child.wait()
