"""The machine's read bandwidth and arithmetic peaks, from probe.cc compiled for it on the spot."""

from __future__ import annotations

import ctypes
import os
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from .problem import cold_bytes, has_bfloat16

READ, FMA, BFLOAT16 = "GB/s of reading", "GFLOP/s in float32", "GFLOP/s in bfloat16"


class Probe:
    """Each probe does a fixed amount of work on all threads, and returns how much."""

    def __init__(self, threads: int) -> None:
        self._threads = ctypes.c_int64(threads)
        self._memory = np.ones(2 * cold_bytes(), np.uint8)  # NumPy asks for huge pages
        flags = ["-std=c++20", "-O3", "-march=native", "-ffp-contract=fast", "-pthread"]
        with tempfile.TemporaryDirectory() as folder:
            source, library = Path(__file__).with_suffix(".cc"), Path(folder, "probe.so")
            compiler = os.environ.get("CXX", "c++")
            subprocess.run(
                [compiler, *flags, "-shared", "-fPIC", source, "-o", library], check=True
            )
            self._library = ctypes.CDLL(str(library))
        self._library.ReadBytes.restype = self._library.MultiplyAndAdd.restype = ctypes.c_int64

    def read_bytes(self) -> int:
        skipped = -self._memory.ctypes.data % 64  # so that no load straddles two cache lines
        memory = self._memory[skipped:]
        size = ctypes.c_int64(memory.size)
        return int(self._library.ReadBytes(self._threads, memory.ctypes, size))

    def peaks(self) -> dict[str, Callable[[], int]]:
        run = self._library.MultiplyAndAdd
        peaks = {FMA: lambda: int(run(self._threads, False))}
        return (
            peaks | {BFLOAT16: lambda: int(run(self._threads, True))} if has_bfloat16() else peaks
        )
