"""What quantized storage costs SmolLM2-135M: teacher-forced KL from the float16 cache."""

from __future__ import annotations

import argparse

import timing

timing.use_threads(2)

import numpy as np  # noqa: E402
from numpy.typing import NDArray  # noqa: E402

from kvffi.llm.model import Model  # noqa: E402
from workload import SMALL, prose  # noqa: E402

TOKENS = 1024
TARGETS = {"q8": 0.001, ("q8", "q4"): 0.008, "q4": 0.02}


def log_probabilities(model: Model, tokens: list[int], step: int) -> NDArray[np.float32]:
    """After every token. Pages are sealed when a step ends, so small steps read sealed pages."""
    model.cache.add_sequence(0)
    rows = np.empty((len(tokens), model.config.vocab), np.float32)
    for start in range(0, len(tokens), step):
        logits = model.score(0, tokens[start : start + step]).astype(np.float64)
        logits -= logits.max(axis=1, keepdims=True)
        rows[start : start + step] = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--step", type=int, default=4, help="tokens a step (default: %(default)s)")
    step, model = parser.parse_args().step, Model(SMALL, kv_dtype="float16")
    tokens = prose(model, TOKENS + 1)
    exact = log_probabilities(model, tokens[:-1], step)

    def perplexity(rows: NDArray[np.float32]) -> float:
        return float(np.exp(-rows[np.arange(TOKENS), tokens[1:]].mean()))

    print("| Storage | Mean KL | Target | Same top token | Perplexity |\n|---|---|---|---|---|")
    print(f"| float16 | | | | {perplexity(exact):.2f} |")
    for kv_dtype, target in TARGETS.items():
        rows = log_probabilities(Model(SMALL, kv_dtype=kv_dtype), tokens[:-1], step)
        divergence = (np.exp(exact) * (exact - rows)).sum(dtype=np.float64) / TOKENS
        same = (rows.argmax(axis=1) == exact.argmax(axis=1)).mean()
        print(f"| {kv_dtype} | {divergence:.5f} | {target} | {same:.1%} | {perplexity(rows):.2f} |")


if __name__ == "__main__":
    main()
