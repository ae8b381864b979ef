"""What a fork, a pop and beginning a step cost beside one layer's decode, and what forks weigh."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import time

import timing

timing.use_threads(2)

import numpy as np  # noqa: E402
import tvm_ffi  # noqa: E402

from synthetic import filled_cache, memory, normal, reference  # noqa: E402

CALLS = ("fork", "pop", "begin_forward")


def call_times(tokens: int) -> dict[str, float]:
    """Through the registered functions, as a host calls them."""
    layers = max(1, 2**16 // tokens)  # more than the L3 cache holds
    cache, kv = filled_cache(tokens, num_layers=layers)
    q, new = normal(1, 32, 128), normal(2, 1, 8, 128)
    ids = lengths = tvm_ffi.Shape([1])
    fork, pop, begin, end = (
        tvm_ffi.get_global_func("kvffi.cache." + name)
        for name in ("fork_sequence", "pop", "begin_forward", "end_forward")
    )
    samples: dict[str, list[float]] = {name: [] for name in (*CALLS, "decode")}

    def timed(name: str, call: tvm_ffi.Function, *arguments: object) -> object:
        start = time.perf_counter()
        result = call(*arguments)
        samples[name].append(time.perf_counter() - start)
        return result

    for round_ in range(600):
        timed("fork", fork, cache, 0, 1, None)
        timed("begin_forward", begin, cache, ids, lengths, None)
        for layer in range(layers if round_ % 50 == 0 else 0):
            out = timed("decode", cache.attention, layer, q, *new)
        end(cache)
        timed("pop", pop, cache, 1, 1)
        cache.remove_sequence(1)
    held = np.concatenate([kv[:, np.arange(tokens) % kv.shape[1], 0], new[:, :, 0]], axis=1)
    np.testing.assert_allclose(np.from_dlpack(out)[0, 0], reference(q[0, 0], *held), atol=1e-3)
    return {name: statistics.median(times) for name, times in samples.items()}


def fork_memory() -> float:
    """Resident memory of a prompt and 64 forks that have each decoded, over the prompt's alone."""
    cache, kv = filled_cache(4096, num_layers=8, room=65 * 16)
    prompt, before = 4096 * cache.stats().bytes_per_token, memory()
    for child in range(1, 65):
        cache.fork_sequence(0, child)
        cache.write(child, *np.broadcast_to(kv[:, None, :1], (2, 8, 1, 8, 128)))
    return (prompt + memory() - before) / prompt


def stats_ratio() -> float:
    """The time of `stats()` with 100,000 sequences, over that with ten."""
    caches = {count: filled_cache(16, num_layers=1)[0] for count in (10, 100_000)}
    for count, cache in caches.items():
        for seq in range(1, count):
            cache.add_sequence(seq)
    seconds = timing.alternate({count: cache.stats for count, cache in caches.items()})
    return seconds[100_000] / seconds[10]


def plugin_seconds() -> float:
    """What the entry point adds to `import tvm`."""
    code = (
        "import time, tvm; start = time.perf_counter(); "
        "from kvffi._plugin import load; load(); print(time.perf_counter() - start)"
    )
    environment = {**os.environ, "TVM_DEVICE_BACKEND_AUTOLOAD": "0"}
    runs = (
        subprocess.check_output([sys.executable, "-c", code], env=environment) for _ in range(5)
    )
    return statistics.median(map(float, runs))


def main() -> None:
    print("| Tokens | One layer's decode |", " | ".join(CALLS), "|\n|---|---|---|---|---|")
    for tokens in (4096, 32768, 40960, 327680):
        times = call_times(tokens)
        cells = [
            f"{times[name] * 1e6:.1f} µs ({times[name] / times['decode']:.2%})" for name in CALLS
        ]
        print(f"| {tokens:,} | {times['decode'] * 1e3:.2f} ms |", " | ".join(cells), "|")
    print(f"\n64 forks of a 4,096-token prompt take {fork_memory():.2f} times its memory.")
    print(f"With 100,000 sequences, stats() takes {stats_ratio():.2f} times as long as with ten.")
    print(f"Loading the plugin adds {plugin_seconds() * 1e3:.0f} ms to `import tvm`.")


if __name__ == "__main__":
    main()
