"""What windows save and what each layer's rules cost, on the CPU. It prints a table in Markdown.

Memory is the growth of a new process's resident set. Times are medians of alternating runs, and
each contender's output is first checked against float64. It exits with 1 if a target is missed.
"""

from __future__ import annotations

import timing

timing.use_threads(len(timing.CORES))

import argparse  # noqa: E402
import functools  # noqa: E402
import multiprocessing  # noqa: E402
import sys  # noqa: E402
from collections.abc import Callable  # noqa: E402
from concurrent.futures import ProcessPoolExecutor  # noqa: E402

import numpy as np  # noqa: E402
import tvm_ffi  # noqa: E402

import kvffi  # noqa: E402
from kvffi import Layer  # noqa: E402
from synthetic import SHAPE_A, memory  # noqa: E402

HEADS, KV_HEADS, SIZE = SHAPE_A.values()
WINDOW, CONTEXT = 1024, 32768


def make(
    layers: list[Layer], tokens: int, heads: int = HEADS, **options: object
) -> kvffi.PagedKVCache:
    cache = kvffi.PagedKVCache(
        num_layers=len(layers),
        num_qo_heads=heads,
        num_kv_heads=KV_HEADS,
        head_dim=SIZE,
        max_tokens=tokens,
        layers=layers,
        **options,
    )
    cache.add_sequence(0)
    return cache


def rows(tokens: int, heads: int) -> np.ndarray:
    random = np.random.default_rng(heads).standard_normal((min(tokens, 1021), heads, SIZE))
    return np.resize(random.astype(np.float16), (tokens, heads, SIZE))


def memory_taken(frees: bool, step: int) -> int:
    windows = [WINDOW] * 5 + [None]
    k = rows(step, KV_HEADS)
    before = memory()
    layers = [Layer(window=size if frees else None) for size in windows]
    cache = make(layers, CONTEXT, KV_HEADS, layer_windows=None if frees else windows)
    for _ in range(CONTEXT // step):
        with cache.forward([0], [step]):
            for layer in range(len(layers)):
                cache.attention(layer, k, k, k) if windows[layer] else cache.append(layer, k, k)
    return memory() - before


def memory_ratio(step: int) -> float:
    def in_new_process(frees: bool) -> int:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(memory_taken, frees, step).result()

    return in_new_process(True) / in_new_process(False)


def check(layer: Layer, out: np.ndarray, q: np.ndarray, k: np.ndarray) -> None:
    """The last token's first head. Keys serve as values too."""
    keys = k[-(layer.window or len(k)) :, 0].astype(float)
    scores = keys @ q[-1, 0].astype(float) * SIZE**-0.5
    if layer.softcap:
        scores = layer.softcap * np.tanh(scores / layer.softcap)
    if layer.alibi_slopes:
        scores += layer.alibi_slopes[0] * np.arange(1 - len(keys), 1)
    total = np.exp(scores).sum() + np.exp((layer.sink_logits or [-np.inf])[0])
    np.testing.assert_allclose(out[-1, 0], np.exp(scores) @ keys / total, atol=2e-3)


def steppers(
    rules: list[Layer], context: int, count: int, repeats: int
) -> list[Callable[[], None]]:
    """For each rule, a step of `count` tokens after `context` in `repeats` layers, which is undone.

    They share a cache, since where its memory happens to lie matters more than any rule.
    """
    layers = rules * repeats
    cache, k = make(layers, context + count), rows(context + count, KV_HEADS)
    for start in range(0, context, 2048):
        part = np.broadcast_to(k[start : start + 2048], (len(layers), 2048, KV_HEADS, SIZE))
        cache.write(0, part, part)
    q, new = rows(count, HEADS), k[context:].copy()
    out = np.empty_like(q)

    def step(first: int) -> None:
        tvm_ffi.get_global_func("kvffi.cache.begin_forward")(cache, [0], [count], None)
        for index in range(first, len(layers), len(rules)):
            cache.attention(index, q, new, new, out=out)
        tvm_ffi.get_global_func("kvffi.cache.abort_forward")(cache)

    for first, rule in enumerate(rules):
        step(first)
        check(rule, out, q, k)
    return [functools.partial(step, first) for first in range(len(rules))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30)
    options = {"rounds": parser.parse_args().rounds, "turn": 0.05, "budget": 60.0}
    results = [
        (f"Memory after 32k tokens in steps of {step:,}", memory_ratio(step), 0.22)
        for step in (512, CONTEXT)
    ]
    calls = {
        context: steppers([Layer(window=WINDOW)], context, 1, 16)[0] for context in (2048, 131072)
    }
    times = timing.alternate(calls, **options)
    results.append(
        ("A window layer's decode at 128k, against 2k", times[131072] / times[2048], 1.03)
    )
    rules = {
        "Plain": (Layer(), 1.0, 1.0),
        "Sinks": (Layer(sink_logits=[2.0] * HEADS), 1.03, 1.03),
        "A soft cap": (Layer(softcap=50.0), 1.10, 1.25),
        "ALiBi": (Layer(alibi_slopes=[0.01] * HEADS), None, None),
    }
    for at, (work, shape) in enumerate({"decode": (4096, 1, 8), "prefill": (0, 1024, 1)}.items()):
        steps = steppers([rule[0] for rule in rules.values()], *shape)
        times = timing.alternate(dict(zip(rules, steps, strict=True)), **options)
        results += [
            (f"{name} in {work}", times[name] / times["Plain"], rules[name][1 + at])
            for name in list(rules)[1:]
        ]
    print(f"{timing.processor()}, {len(timing.CORES)} cores\n\n| | Ratio | Target |\n|---|---|---|")
    for title, ratio, target in results:
        print(f"| {title} | {ratio:.3f} | {target or ''} |")
    sys.exit(any(target and ratio > target for _, ratio, target in results))


if __name__ == "__main__":
    main()
