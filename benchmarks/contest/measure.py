"""Times all contenders on one case, in turns, beside the machine's limit for that kind of work."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import timing

from .plan import CONTENDERS, LONG, ONE_THREAD, SHAPES, WORKS, Contender
from .probe import Probe
from .problem import PAGE, Problem, UnsupportedError

OURS = "kvffi:float16"
OURS_ON_LONG = "kvffi:320k"
OURS_ON_ONE_THREAD = "kvffi:1thread"


class Score(NamedTuple):
    contender: Contender
    seconds: float  # for one layer
    rate: float  # bytes a second in decode, floating-point operations a second in prefill
    error: float
    correct: bool


@dataclass
class Result:
    shape: str
    work: str
    prefill: bool
    limit: float  # the probe's rate
    scores: dict[str, Score]
    busy_cores: float  # what other processes used meanwhile

    @property
    def title(self) -> str:
        return f"{self.shape}, {WORKS[self.work].title}"

    def fastest_peer(self) -> Score | None:
        peers = (score for score in self.scores.values() if score.contender.is_peer)
        return min(peers, key=lambda score: score.seconds, default=None)


def _entries(
    shape: str, work: str, problem: Problem, names: Iterable[str]
) -> Iterator[tuple[str, Contender, Problem]]:
    for name in names:
        yield name, CONTENDERS[name], problem
        if name == OURS and shape == "one-head":
            yield OURS_ON_ONE_THREAD, ONE_THREAD, problem
        elif name == OURS and work == "d32k":
            long = CONTENDERS[name]._replace(title="kvffi float16, 320k")
            yield OURS_ON_LONG, long, Problem(problem.shape, LONG)


def measure(shape: str, work: str, names: Iterable[str], probe: Probe, rounds: int) -> Result:
    entries, runners = {}, {}
    case = Problem(SHAPES[shape], WORKS[work])
    for name, contender, problem in _entries(shape, work, case, names):
        try:
            runners[name] = contender.prepare(problem)
        except UnsupportedError:
            continue
        entries[name] = contender, problem
    prefill = case.work.new > PAGE
    limit = probe.multiply_and_add if prefill else probe.read_bytes
    disturbance = timing.Disturbance()
    calls = {name: runner.run for name, runner in runners.items()}
    times = timing.alternate({"limit": limit, **calls}, rounds=rounds, budget=0.4 * rounds)
    result = Result(shape, work, prefill, limit() / times["limit"], {}, disturbance.cores())
    for name, (contender, problem) in entries.items():
        runner = runners[name]
        seconds, error = times[name] / runner.repeats, problem.error(runner.output())
        rate = (problem.flops if prefill else runner.kv_bytes) / seconds
        result.scores[name] = Score(contender, seconds, rate, error, error <= runner.tolerance)
    return result
