"""What spilling gives chats that take turns, and how much of a full store can be reached.

It needs the extras `llm` and `valkey`, and a `valkey-server` or `redis-server` to start.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import timing

timing.use_threads(len(timing.CORES))
os.environ.setdefault("TVM_BIND_THREADS", "0")  # as `kvffi generate` does

import numpy as np  # noqa: E402

import kvffi  # noqa: E402
import workload  # noqa: E402
from borrowed import ValkeyServer  # noqa: E402
from kvffi.llm.decoding.generation import Report  # noqa: E402
from kvffi.llm.model import Model  # noqa: E402

ANSWER_TOKENS = 64
TOKEN_BYTES = 23_040  # SmolLM2-135M in float16


@contextlib.contextmanager
def empty_stores(limit: int) -> Iterator[dict[str, kvffi.Store]]:
    options = "--maxmemory", str(limit), "--maxmemory-policy", "allkeys-lru"
    with ValkeyServer(*options) as server, tempfile.TemporaryDirectory() as folder:
        yield {
            "Memory": kvffi.open_store("memory://", max_bytes=limit),
            "Folder": kvffi.open_store(folder, max_bytes=limit),
            "Server": kvffi.open_store(server.url),
        }


@dataclasses.dataclass
class Host:
    model: Model
    prefixes: kvffi.PrefixStore | None
    reports: list[Report] = dataclasses.field(default_factory=list)

    def answer(self, prompt: list[int]) -> list[int]:
        options = {"prefixes": self.prefixes, "stop_tokens": set()}
        tokens, report = workload.answer(self.model, prompt, ANSWER_TOKENS, **options)
        # What is still being written would slow the next host, so it is charged to this decode.
        started = time.perf_counter()
        workload.require(self.prefixes is None or self.prefixes.flush(), "a store failed")
        report.decode_seconds += time.perf_counter() - started
        self.reports.append(report)
        return tokens


def chats(name: str, count: int, length: int, turns: int) -> None:
    longest = length + 20 + turns * (ANSWER_TOKENS + 16)
    with empty_stores(2 * count * longest * TOKEN_BYTES) as stores:
        hosts = {"No spilling": Host(Model(name, max_tokens=count * longest // 4), None)}
        for kind, store in stores.items():
            model = Model(name, max_tokens=count * longest // 4)
            hosts[kind] = Host(model, kvffi.PrefixStore(model.cache, store, spill=True))
        encode, order = model.chat.encode, list(hosts)
        texts = [encode(f"{n}. Read this.\n") + workload.prose(model, length) for n in range(count)]
        same = 0
        for turn in range(turns):
            for text in texts:
                text += encode(f"\n\nQuestion {turn}: what else does it say?\n")
                order.append(order.pop(0))  # so that none always follows the long prefill
                answers = {kind: hosts[kind].answer(text) for kind in order}
                same += all(own == answers["No spilling"] for own in answers.values())
                text += answers["No spilling"]
    print(f"\n{count} chats of {length:,} tokens or more on {name}, {turns} turns each")
    print("(targets: the first token 10 times sooner, and decode at 0.95 or more)\n")
    print("| Store | Reused | First token | Sooner by | Decode speed | In first turns |")
    print("|---|---|---|---|---|---|")
    plain = hosts["No spilling"].reports
    plain_wait = statistics.median(report.prefill_seconds for report in plain[count:])
    for kind, host in hosts.items():
        later = host.reports[count:]
        reused = sum(x.reused_tokens for x in later) / sum(x.prompt_tokens for x in later)
        wait = statistics.median(report.prefill_seconds for report in later)
        speed, first_speed = (
            sum(x.decode_seconds for x in plain[:stop])
            / sum(x.decode_seconds for x in host.reports[:stop])
            for stop in (None, count)
        )
        cells = f"{wait:.3f} s | {plain_wait / wait:.1f} | {speed:.3f} | {first_speed:.3f}"
        print(f"| {kind} | {reused:.0%} | {cells} |")
    print(f"\nAll gave the same answer in {same} of {count * turns} turns.")


def reachable() -> None:
    count, length, sizes = 16, 1024, dict[str, Any](workload.SMALL_SHAPE)
    limit = count * length * TOKEN_BYTES // 2
    rows = np.ones(
        (2, sizes["num_layers"], length, sizes["num_kv_heads"], sizes["head_dim"]), np.float16
    )
    print(f"\nA store of {limit >> 20} MiB, half the working set (target: 80% but for a server)\n")
    print("| Store | Reachable, as a share of the limit |\n|---|---|")
    with empty_stores(limit) as stores:
        for kind, store in stores.items():
            cache = kvffi.PagedKVCache(**sizes, max_tokens=2 * length, model_id="benchmark")
            prefixes = kvffi.PrefixStore(cache, store, spill=True)
            for number in np.random.default_rng(0).integers(count, size=6 * count).tolist():
                reused = prefixes.add_sequence(0, tokens=[number] * (length + 1))
                cache.write(0, *np.ascontiguousarray(rows[:, :, reused:]))
                prefixes.publish(0, [number] * length)
                cache.remove_sequence(0)
                workload.require(prefixes.flush(), "a store failed")
            prefixes.close()
            tokens = 0
            for number in range(count):
                cache.clear()
                tokens += prefixes.add_sequence(0, tokens=[number] * (length + 1))
            print(f"| {kind} | {tokens * TOKEN_BYTES / limit:.1%} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("chats", "reachable"))
    parser.add_argument("--chats", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=1500)
    parser.add_argument("--turns", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.chats < 4 or arguments.turns < 2:
        parser.error("it takes at least 4 chats and 2 turns")
    print(f"{timing.processor()}, {len(timing.CORES)} cores")
    disturbance = timing.Disturbance()
    if arguments.only != "chats":
        reachable()
    if arguments.only != "reachable":
        chats(workload.SMALL, arguments.chats, arguments.tokens, arguments.turns)
    print(f"\nOther processes kept {disturbance.cores():.2f} cores busy.")


if __name__ == "__main__":
    main()
