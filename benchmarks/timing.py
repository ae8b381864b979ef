"""Timing that the benchmarks share: contenders take turns, so that drift touches them all alike."""

from __future__ import annotations

import os
import platform
import re
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

Name = TypeVar("Name")

CORES = os.sched_getaffinity(0)


def use_threads(count: int) -> None:
    """Sets the size of every thread pool. Call it before importing NumPy, TVM or PyTorch."""
    os.environ["TVM_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = str(count)
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # only references use it


def processor() -> str:
    """The processor's name, for the caption of a table."""
    facts = dict(re.findall(r"^(.+?)\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    if "model name" not in facts:
        return platform.machine()
    # A virtual machine's name for it rarely tells the generation.
    return f"{facts['model name']} (family {facts['cpu family']}, model {facts['model']})"


def settle() -> None:
    """Waits for the last contender's threads to stop spinning, and undoes its pinning."""
    os.sched_setaffinity(0, CORES)
    nap, deadline = 0.01, time.perf_counter() + 1
    while time.perf_counter() < deadline:
        before = time.process_time()
        time.sleep(nap)
        if time.process_time() - before < nap / 10:
            return


def time_once(call: Callable[[], object]) -> float:
    """The seconds that one call takes."""
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def alternate(
    calls: Mapping[Name, Callable[[], object]],
    *,
    rounds: int = 5,
    turn: float = 0.1,
    budget: float = 2.0,
) -> dict[Name, float]:
    """The median seconds of each call.

    In each round every call is repeated for `turn` seconds. One that has had `budget` seconds sits
    out the remaining rounds, and one that spends them on its warm-up is timed by that alone.
    """
    samples: dict[Name, list[float]] = {}
    for name, call in calls.items():
        settle()
        warm_up = time_once(call)
        samples[name] = [warm_up] if warm_up > budget else []
    for _ in range(rounds):
        for name, call in calls.items():
            if sum(samples[name]) > budget:
                continue
            settle()
            end = time.perf_counter() + turn
            while time.perf_counter() < end:
                samples[name].append(time_once(call))
    return {name: statistics.median(times) for name, times in samples.items()}


class Disturbance:
    """Tells how many cores other processes have kept busy since it was made."""

    def __init__(self) -> None:
        self._start, self._used = time.perf_counter(), self._used_by_others()

    def cores(self) -> float:
        used = self._used_by_others() - self._used
        return max(0.0, used / (time.perf_counter() - self._start))

    @staticmethod
    def _used_by_others() -> float:
        ticks = [int(field) for field in Path("/proc/stat").read_text().split()[1:9]]
        busy = sum(ticks) - ticks[3] - ticks[4]  # less idle time and waits for the disk
        return busy / os.sysconf("SC_CLK_TCK") - sum(os.times()[:4])


def replace_marked(page: Path, mark: str, text: str) -> None:
    """Puts `text` between the lines `<!-- mark -->` and `<!-- /mark -->` of a Markdown page."""
    opening, closing = f"<!-- {mark} -->\n", f"<!-- /{mark} -->"
    before, _, rest = page.read_text(encoding="utf-8").partition(opening)
    _, closed, after = rest.partition(closing)
    if not closed:
        raise SystemExit(f"{page} needs the lines {opening.strip()} and {closing}")
    page.write_text(f"{before}{opening}{text.strip()}\n{closing}{after}", encoding="utf-8")
