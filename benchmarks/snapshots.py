"""Saving and loading against plain writes and reads of as many bytes."""

from __future__ import annotations

import argparse
import os
import statistics
import tempfile
from pathlib import Path

import timing

timing.use_threads(2)

import numpy as np  # noqa: E402

from synthetic import filled_cache, memory, reset_peak  # noqa: E402

LAYERS = 32
TOKENS_PER_MIB = 8


def measure(mebibytes: int, folder: Path, rounds: int) -> None:
    tokens = mebibytes * TOKENS_PER_MIB
    cache, kv = filled_cache(tokens, num_layers=LAYERS)
    buffer = np.ones(mebibytes << 20, np.uint8)
    ours, plain = folder / "snapshot", folder / "plain"

    def write(durable: bool) -> None:
        with plain.open("wb") as file:
            file.write(buffer)
            if durable:
                file.flush()
                os.fsync(file.fileno())

    def read() -> None:
        with plain.open("rb") as file:
            file.readinto(buffer)

    samples: dict[str, list[tuple[float, float]]] = {"save": [], "durable save": [], "load": []}
    reset_peak()
    before = memory()
    for _ in range(rounds):
        for name, durable in [("save", False), ("durable save", True)]:
            ours.unlink(missing_ok=True)
            plain.unlink(missing_ok=True)
            saving = timing.time_once(lambda durable=durable: cache.save(0, ours, durable=durable))
            samples[name].append((saving, timing.time_once(lambda durable=durable: write(durable))))
        cache.remove_sequence(0)
        cache.load(0, ours)  # a file's first reading is slower, for both
        read()
        cache.remove_sequence(0)
        samples["load"].append(
            (timing.time_once(lambda: cache.load(0, ours)), timing.time_once(read))
        )
    extra = (memory("VmHWM") - before) / 2**20
    last = np.from_dlpack(cache.read(0, start=tokens - 99)[1])[-1]
    np.testing.assert_array_equal(last, kv[1, np.arange(tokens - 99, tokens) % kv.shape[1]])
    for name, pairs in samples.items():
        own, other = map(statistics.median, zip(*pairs, strict=True))
        cells = f"{own:.3f} s | {other:.3f} s | {own / other:.2f} | {extra:.0f} MiB"
        print(f"| {mebibytes:,} MiB | {name} | {cells} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[512, 5120], help="in MiB")
    parser.add_argument("--folder", help="on the disk to measure")
    arguments = parser.parse_args()
    print("| Size | Call | kvffi | Plain | Ratio | Extra memory |\n|---|---|---|---|---|---|")
    for size in arguments.sizes:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            measure(size, Path(folder), rounds=5 if size < 2048 else 1)


if __name__ == "__main__":
    main()
