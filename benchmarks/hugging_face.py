"""SmolLM2-135M under transformers, on kvffi and on DynamicCache and StaticCache with SDPA.

It needs the `transformers` extra. Contenders take turns, and their texts must be equal. A decode
time is the median of a run's tokens. The exit status is 1 if a target is missed.
"""

from __future__ import annotations

import timing

timing.use_threads(len(timing.CORES))

import argparse  # noqa: E402
import copy  # noqa: E402
import inspect  # noqa: E402
import statistics  # noqa: E402
import sys  # noqa: E402
import time  # noqa: E402
from typing import Any  # noqa: E402

import torch  # noqa: E402
import transformers  # noqa: E402

import kvffi  # noqa: E402

MODEL, NEW_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 32
FORWARD = inspect.signature(transformers.LlamaModel.forward)
CACHE = "cache" if "cache" in FORWARD.parameters else "past_key_values"  # it was renamed
STORY = "".join(f"On day {n}, the keeper counted {n * 37 % 101} ships. " for n in range(400))


class Clock:
    """A streamer that notes when each token comes."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def run(
    model: Any, ids: torch.Tensor, count: int, **options: Any
) -> tuple[list[int], float, float]:
    """The tokens, the seconds to the first, and those of each later one."""
    clock, start = Clock(), time.perf_counter()
    tokens = model.generate(
        ids, min_new_tokens=count, max_new_tokens=count, streamer=clock, **options
    )
    gaps = [b - a for a, b in zip(clock.times[1:], clock.times[2:], strict=False)]
    return tokens[0].tolist(), clock.times[1] - start, statistics.median(gaps or [0.0])


def decode(plain: Any, ours: Any, ids: torch.Tensor, rounds: int) -> dict[str, float]:
    """Each cache is filled once, and copied for each run."""
    filled = {
        "kvffi": (ours, transformers.DynamicCache()),
        "DynamicCache": (plain, transformers.DynamicCache()),
        "StaticCache": (plain, transformers.StaticCache(plain.config, ids.shape[1] + NEW_TOKENS)),
    }
    for model, cache in filled.values():
        model(ids[:, :-1], **{CACHE: cache}, logits_to_keep=1)
    times: dict[str, list[float]] = {name: [] for name in filled}
    for _ in range(rounds):
        texts = []
        for name, (model, cache) in filled.items():
            text, _, each = run(model, ids, NEW_TOKENS, **{CACHE: copy.deepcopy(cache)})
            texts.append(text)
            times[name].append(each)
        if texts.count(texts[0]) < len(texts):
            sys.exit("the texts differ")
    return {name: statistics.median(own) for name, own in times.items()}


def both_models() -> tuple[Any, Any]:
    """The plain model, and a copy to attach that shares its memory."""
    transformers.logging.set_verbosity_error()
    plain = transformers.AutoModelForCausalLM.from_pretrained(
        MODEL, dtype=torch.float32, attn_implementation="sdpa"
    )
    ours = copy.deepcopy(plain)
    ours.load_state_dict(plain.state_dict(), assign=True)
    return plain, ours


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds, others = parser.parse_args().rounds, timing.Disturbance()
    tokenizer, (plain, ours) = transformers.AutoTokenizer.from_pretrained(MODEL), both_models()
    attached = kvffi.transformers.attach(ours)
    document = tokenizer(STORY, return_tensors="pt").input_ids[:, :4096]
    rows = []
    for length, target in [(128, 1.0), (4096, 2.0)]:
        times = decode(plain, ours, document[:, :length], rounds)
        own, peer = times.pop("kvffi"), min(times, key=times.__getitem__)
        rows.append((f"A token after {length:,}", own, times[peer], peer, target))
    firsts = []
    for question in ("How many ships came on the third day?", "What did the keeper count?"):
        ids = torch.cat([document, tokenizer(question, return_tensors="pt").input_ids], 1)
        firsts.append(run(ours, ids, 1))
    theirs = run(plain, ids, 1)
    if theirs[0] != firsts[1][0]:
        sys.exit("the texts differ")
    rows.append(
        ("First token of a second question on 4,096", firsts[1][1], theirs[1], "DynamicCache", 30.0)
    )
    checks = [
        timing.time_once(lambda: attached._monitor.look(time.monotonic_ns())) for _ in range(9)
    ]
    print(f"The check of the model takes {statistics.median(checks) * 1e3:.1f} ms.")
    print(f"{timing.processor()}, {len(timing.CORES)} cores; others used {others.cores():.2f}\n")
    print("| Work | kvffi | Against | Ratio | Target |\n|---|---|---|---|---|")
    for title, own, peer_time, peer, target in rows:
        print(
            f"| {title} | {own * 1e3:,.1f} ms | {peer_time * 1e3:,.1f} ms, {peer} |"
            f" {peer_time / own:.2f} | {target:g} |"
        )
    sys.exit(any(peer_time / own < target for _, own, peer_time, _, target in rows))


if __name__ == "__main__":
    main()
