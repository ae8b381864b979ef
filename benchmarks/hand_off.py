"""The request cache at two sizes, and what a hand-off adds to the time to the first token.

It needs the extras `llm` and `valkey`, and a `valkey-server` or `redis-server` to start.
"""

from __future__ import annotations

import argparse
import contextlib
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import timing

timing.use_threads(int(os.environ.get("TVM_NUM_THREADS", "2")))

import numpy as np  # noqa: E402

import kvffi  # noqa: E402
from borrowed import ValkeyServer  # noqa: E402
from kvffi.llm import hand_off  # noqa: E402
from kvffi.llm.decoding.generation import generate  # noqa: E402
from kvffi.llm.model import Model  # noqa: E402
from workload import SMALL, prose, require  # noqa: E402

SIZES, SAMPLE = (10_000, 1_000_000), 2000
PROMPT_TOKENS, ANSWER_TOKENS = 2000, 16
KEY = kvffi.RequestKey(1)

decoder_model: Model


def keys() -> None:
    """Each round releases, binds and queries keys drawn at random from all that are bound."""
    array, rng = np.arange(256, dtype=np.uint8), random.Random(0)
    managers = {size: kvffi.KvCacheManager(ttl=3600) for size in SIZES}
    ids = {size: [rng.getrandbits(64) for _ in range(size)] for size in SIZES}
    for size, manager in managers.items():
        batch = manager.add_batch([array])
        for number in ids[size]:
            manager.bind(kvffi.RequestKey(number), batch, offset=number % 256, size=1)
    times: dict[tuple[str, int], list[float]] = {}
    for _ in range(15):
        for size, manager in managers.items():
            chosen, others = (
                [kvffi.RequestKey(number) for number in rng.sample(ids[size], SAMPLE)] for _ in "ab"
            )
            calls: dict[str, Callable[[kvffi.RequestKey], object]] = {
                "release": manager.release,
                "bind": lambda key, m=manager: m.bind(key, 0, offset=key.id % 256, size=1),
                "query": manager.query,
            }
            for name, call in calls.items():
                started = time.perf_counter()
                for key in others if name == "query" else chosen:
                    call(key)
                times.setdefault((name, size), []).append((time.perf_counter() - started) / SAMPLE)
            found = np.from_dlpack(manager.query(chosen[0])[0])[0]
            require(found == chosen[0].id % 256 and manager.stats().requests == size, "a key")
    for name in ("bind", "query", "release"):
        few, many = (statistics.median(times[name, size]) * 1e6 for size in SIZES)
        print(
            f"{name}: {few:.2f} us with {SIZES[0]:,} keys, {many:.2f} us with {SIZES[1]:,}: "
            f"{many / few:.2f} times (target: 3 at most)"
        )


def forget_prefixes(model: Model) -> None:
    """Unlike `clear`, this leaves the pool's memory in place, as it is in a server at work."""
    name, model.cache.model_id = model.cache.model_id, ""
    model.cache.model_id = name


def start_decoder(kv_dtype: str) -> None:
    global decoder_model
    decoder_model = Model(SMALL, kv_dtype=kv_dtype)


def decode(location: str) -> tuple[float, list[int]]:
    """When the first token came, by a clock that processes share, and the answer."""
    forget_prefixes(decoder_model)
    tokens = hand_off.decode(decoder_model, kvffi.Transfer(location), KEY, ANSWER_TOKENS)
    first = next(tokens)
    return time.monotonic(), [first, *tokens]


def first_token(kv_dtype: str, rounds: int) -> None:
    """Both processes have loaded the model, and share this machine's cores with the server."""
    model, spawn = Model(SMALL, kv_dtype=kv_dtype), multiprocessing.get_context("spawn")
    prompt = prose(model, PROMPT_TOKENS)
    with contextlib.ExitStack() as stack:
        decoder = stack.enter_context(ProcessPoolExecutor(1, spawn, start_decoder, (kv_dtype,)))
        locations = {
            "one process": None,
            "folder": stack.enter_context(tempfile.TemporaryDirectory()),
            "Valkey": stack.enter_context(ValkeyServer()).url,
        }

        def answer(location: str | None, tokens: list[int]) -> tuple[float, list[int]]:
            forget_prefixes(model)
            timing.settle()
            started = time.monotonic()
            if location is None:
                stream = generate(model, tokens, ANSWER_TOKENS)
                first = next(stream)
                return time.monotonic() - started, [first, *stream]
            answering = decoder.submit(decode, location)
            hand_off.prefill(model, kvffi.Transfer(location), KEY, tokens)
            arrived, text = answering.result()
            return arrived - started, text

        for location in locations.values():
            answer(location, prompt)
        names = list(locations)
        orders = [names[turn % 3 :] + names[: turn % 3] for turn in range(rounds)]
        runs = [{name: answer(locations[name], prompt) for name in order} for order in orders]
    require(len({tuple(text) for run in runs for _, text in run.values()}) == 1, "texts differ")
    alone = statistics.median(run["one process"][0] for run in runs)
    for name in locations:
        seconds = [run[name][0] for run in runs]
        added = f": {statistics.median(seconds) / alone - 1:+.1%} (target: under 5%)"
        print(
            f"{kv_dtype}, {name}: first token after {statistics.median(seconds):.2f} s "
            f"({min(seconds):.2f} to {max(seconds):.2f}){added if locations[name] else ''}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help="keys, float16 or q8; or all")
    parser.add_argument("--rounds", type=int, default=6)
    options = parser.parse_args()
    print(timing.processor())
    for part in options.parts or ("keys", "float16", "q8"):
        keys() if part == "keys" else first_token(part, options.rounds)
