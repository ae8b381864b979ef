"""The speed that kvffi has to reach, as ratios between contenders of one run."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from .measure import OURS, OURS_ON_LONG, OURS_ON_ONE_THREAD, Result, Score
from .plan import MAIN_CASES


class Target(NamedTuple):
    case: str
    title: str
    ratio: float
    bound: float
    at_most: bool = False

    @property
    def met(self) -> bool:
        return self.ratio <= self.bound if self.at_most else self.ratio >= self.bound


def targets(result: Result, threads: int) -> Iterator[Target]:
    """Those whose contenders both ran."""
    for title, slower, faster, bound, at_most in _rules(result, threads):
        if slower and faster:
            yield Target(result.title, title, slower.seconds / faster.seconds, bound, at_most)


def _rules(
    result: Result, threads: int
) -> Iterator[tuple[str, Score | None, Score | None, float, bool]]:
    score, peer = result.scores.get, result.fastest_peer()
    ours, case = score(OURS), (result.shape, result.work)
    one_thread = score(OURS_ON_ONE_THREAD)
    yield f"{threads} threads against one", one_thread, ours, 0.75 * threads, False
    if case not in MAIN_CASES:
        return
    lead = 1.0 if result.prefill else 1.5 if case == ("B", "d32k") else 1.8
    yield "float16 against the fastest peer", peer, ours, lead, False
    yield "vLLM layout against the fastest peer", peer, score("kvffi:vllm"), 1.5, False
    yield "float16 against TVM", score("tvm:float16"), ours, 40 if result.prefill else 20, False
    if result.prefill or result.shape == "A":
        for kv_dtype in ("q8", "q4"):
            gain = 0.85 if result.prefill else 1.3
            yield f"{kv_dtype} against float16", ours, score(f"kvffi:{kv_dtype}"), gain, False
    yield "time at 320k over time at 32k", score(OURS_ON_LONG), ours, 11, True
