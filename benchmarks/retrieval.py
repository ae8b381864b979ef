"""Sparse attention: its speed against dense decoding, and what it costs SmolLM2-135M in KL."""

from __future__ import annotations

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path

import timing

timing.use_threads(2)

import numpy as np  # noqa: E402

from kvffi import Retrieval  # noqa: E402
from synthetic import SHAPE_A, filled_cache, normal, reference  # noqa: E402

CONTEXT, DECODED = 4096, 128
BUDGETS = (256, 512, 1024, 2048)


def decoder(tokens: int, layers: int, retrieval: Retrieval | None) -> Callable[[], None]:
    """A step that decodes one token in each layer, checked once against float64."""
    cache, kv = filled_cache(tokens - 1, num_layers=layers, retrieval=retrieval)
    q, new = normal(layers, 1, SHAPE_A["num_qo_heads"], 128), normal(2, 1, *kv.shape[2:])

    def step(check: bool = False) -> None:
        with cache.forward([0], [1]):
            outputs = [cache.attention(layer, q[layer], *new) for layer in range(layers)]
        if check:
            pages = np.from_dlpack(cache.chosen_pages(0, 0))[0]
            read = (pages[:, None] * 16 + np.arange(16)).ravel()[:-1]
            want = reference(
                q[0, 0, 0], *np.concatenate([kv[:, read % kv.shape[1], 0], new[:, :, 0]], axis=1)
            )
            np.testing.assert_allclose(np.from_dlpack(outputs[0])[0, 0], want, atol=1e-3)
        cache.pop(0, 1)

    step(check=True)
    return step


def speed() -> None:
    print("| Context | Dense | Budget of 4,096 | Ratio | Target |\n|---|---|---|---|---|")
    sparse = Retrieval(budget=4096, dense_layers=0)
    # Enough layers that what the sparse ones read does not stay in the L3 cache.
    cases = [(2**15, 2, 8, 5), (2**17, 1, 4, 12), (2**20, 1, 1, "")]
    for tokens, dense_layers, layers, target in cases:
        steps = {
            "dense": decoder(tokens, dense_layers, None),
            "sparse": decoder(tokens, layers, sparse),
        }
        times = timing.alternate(steps)
        dense, fast = times["dense"] / dense_layers, times["sparse"] / layers
        cells = f"{dense * 1e3:.2f} ms | {fast * 1e3:.2f} ms | {dense / fast:.1f}"
        print(f"| {tokens:,} | {cells} | {target} |")


def quality(budgets: list[int], anchors: list[str], chart: Path | None) -> None:
    from kvffi.llm.model import Model
    from workload import SMALL, prose

    def log_probabilities(retrieval: Retrieval | None) -> np.ndarray:
        model = Model(SMALL, retrieval=retrieval)
        model.cache.load(0, start)
        model.extend(0, tokens[-2 * DECODED : -DECODED])  # gives out the importance
        logits = np.array(
            [model.extend(0, [token]).astype(np.float64) for token in tokens[-DECODED:]]
        )
        logits -= logits.max(axis=1, keepdims=True)
        return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))

    def divergence(name: str, budget: int) -> float:
        options = {"latest": budget - 31} if name == "latest" else {"anchor": name}
        rows = log_probabilities(Retrieval(budget=budget, **options))
        return float((np.exp(exact) * (exact - rows)).sum() / DECODED)

    with tempfile.TemporaryDirectory() as folder:
        model, start = Model(SMALL), Path(folder, "start")
        tokens = prose(model, CONTEXT)
        model.cache.add_sequence(0)
        model.extend(0, tokens[: -2 * DECODED])
        model.cache.save(0, start, durable=False)
        exact = log_probabilities(None)
        print(
            "| Pages chosen by |", " | ".join(map(str, budgets)), "|\n|---|" + "---|" * len(budgets)
        )
        results = {}
        for name in anchors:
            results[name] = [divergence(name, budget) for budget in budgets]
            print(f"| {name} |", " | ".join(f"{x:.4f}" for x in results[name]), "|", flush=True)
    if chart:
        plot(budgets, results, chart)


def plot(budgets: list[int], results: dict[str, list[float]], path: Path) -> None:
    from matplotlib import pyplot

    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(6.4, 3.6), layout="constrained")
    for name, values in results.items():
        axes.loglog(budgets, values, "o--" if name == "latest" else "o-", label=name)
    axes.set_xticks(budgets, list(map(str, budgets)))
    axes.set_xticks([], minor=True)
    axes.set(xlabel=f"Budget, of {CONTEXT:,} tokens", ylabel="KL from dense attention")
    axes.legend()
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    anchors = ["latest", "mean", "quest", "max", "stride", "important"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["speed", "quality"])
    parser.add_argument("--budgets", type=int, nargs="+", default=BUDGETS)
    parser.add_argument("--anchors", nargs="+", choices=anchors, default=anchors)
    parser.add_argument("--chart", type=Path, help="where to draw KL against budget")
    arguments = parser.parse_args()
    if arguments.what == "speed":
        speed()
    else:
        quality(arguments.budgets, arguments.anchors, arguments.chart)


if __name__ == "__main__":
    main()
