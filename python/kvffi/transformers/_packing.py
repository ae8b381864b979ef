"""One pass of the model over runs of tokens from any sequences, with no padding.

Outside attention, a model that allows this treats each token by itself. The cache knows each
sequence's length, so the runs can lie end to end in one row, with their positions given. A
hybrid's recurrent layers would run on from one into the next, so it gets one run, or single tokens.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ._batch import Batch
from ._call import LONG, TOKEN_TYPES
from ._masks import MaskCheck
from ._names import ids_and_lags
from ._products import with_fast_products
from ._rows import Row
from ._runner import Runner
from ._step import Step


class Segment(NamedTuple):
    row: Row
    """As it is before the pass."""
    ids: Sequence[int]
    """The names of its tokens, as _names.py gives them."""
    wanted: int
    """How many of its last tokens' logits are needed."""
    inputs: dict[str, torch.Tensor] | None = None
    """The model's arguments, for a piece of a prompt with images. It is run by `run_alone`."""
    recorded: int | None = None
    """How many of its last tokens `crop` may take back, if a hybrid's tape is to record it."""


def _step_of(
    runner: Runner, batch: Batch, segments: list[Segment], *args: Any, **options: Any
) -> Step:
    """The other arguments are those of `Step` from `first_column` on."""
    growths = [(segment.row, len(segment.ids)) for segment in segments]
    options |= {"hybrid": runner.hybrid, "recorded": segments[0].recorded}
    return Step(batch, runner.attentions, growths, *args, **options)


def run_alone(runner: Runner, batch: Batch, segment: Segment) -> Any:
    """Returns the model's output. As in a packed pass, the model sees no past but by positions."""
    assert segment.inputs is not None
    real = torch.ones((1, len(segment.ids)), dtype=torch.bool, device="cpu")
    check = MaskCheck(real, len(segment.ids), segment.row.length)
    step = _step_of(runner, batch, [segment], 0, tuple(real.shape), check=check)
    arguments = segment.inputs | {"logits_to_keep": max(segment.wanted, 1)}
    return runner.run(step, arguments, lambda: None)


def run_packed(
    runner: Runner,
    batch: Batch,
    segments: list[Segment],
    circumstances: list[str],
    on_step: Callable[[], None] = lambda: None,
    first_column: int = 0,
) -> tuple[Any, list[torch.Tensor]]:
    """Returns the model's output, and each segment's [token, vocabulary] logits.

    Args:
        batch: Any batch in the segments' cache, for the model to take as its cache.
        on_step: Records that the sequences have grown. It may be called twice.
    """
    ids = [token for segment in segments for token in segment.ids]
    positions = [own.row.length + i for own in segments for i in range(len(own.ids))]
    if runner.positions.shifters:
        pairs = ids_and_lags(ids)
        ids = [token for token, _ in pairs]
        positions = [index - lag for index, (_, lag) in zip(positions, pairs, strict=True)]
    computed = None
    # Longrope goes by the pass's largest position, so a long prompt's first chunks need a filler.
    if LONG in circumstances and max(positions) < runner.positions.long_after:
        ids, positions = [ids[0], *ids], [int(runner.positions.long_after), *positions]
        computed = torch.arange(len(ids), device="cpu")[None] > 0
    is_decode = len(ids) == len(segments)
    shape = (len(ids), 1) if is_decode else (1, len(ids))
    inputs = torch.tensor([ids, positions], device=runner.device).view(2, *shape)
    arguments: dict[str, Any] = {"input_ids": inputs[0], "position_ids": inputs[1]}
    arguments |= {own: torch.zeros_like(inputs[0]) for own in TOKEN_TYPES if own in circumstances}
    counts = [max(segment.wanted, int(is_decode)) for segment in segments]
    if is_decode or not any(counts[:-1]):
        counts[-1] = max(counts[-1], 1)  # 0 would mean all
        arguments["logits_to_keep"] = counts[-1]
    else:
        kept: list[int] = []
        end = len(ids) - sum(len(segment.ids) for segment in segments)
        for segment in segments:
            end += len(segment.ids)
            kept += range(end - segment.wanted, end)
        arguments["logits_to_keep"] = torch.tensor(kept, device=runner.device)
    step = _step_of(runner, batch, segments, first_column, shape, computed)
    output = with_fast_products(
        runner.linear_layers if inputs[0].is_cpu else (),
        lambda: runner.run(step, arguments, on_step),
    )
    logits = output.logits.flatten(0, 1).split(counts)
    return output, [own[: segment.wanted] for own, segment in zip(logits, segments, strict=True)]
