"""How fast a store is read, and how much sooner a stored document is answered.

It needs the extras `llm` and `valkey`, and a `valkey-server` or `redis-server` to start.
"""

from __future__ import annotations

import argparse
import contextlib
import multiprocessing
import os
import socket
import statistics
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor

import timing

timing.use_threads(len(timing.CORES))
os.environ.setdefault("TVM_BIND_THREADS", "0")  # as `kvffi generate` does

import numpy as np  # noqa: E402

import kvffi  # noqa: E402
import workload  # noqa: E402
from borrowed import ValkeyServer  # noqa: E402
from kvffi.llm.decoding.generation import Report  # noqa: E402
from kvffi.llm.model import Model  # noqa: E402
from kvffi.prefixes._chain import Chain  # noqa: E402

# Layers, query heads, KV heads and head size.
SHAPES = {"SmolLM2-135M": tuple(workload.SMALL_SHAPE.values()), "Llama-3-8B": (32, 32, 8, 128)}
SPAWN = multiprocessing.get_context("spawn")

Answer = tuple[list[int], Report]


def send_on_request(listener: socket.socket, size: int) -> None:
    connection, _ = listener.accept()
    data = np.random.default_rng(0).bytes(size)
    while connection.recv(1):
        connection.sendall(data)


@contextlib.contextmanager
def plain_tcp(size: int) -> Iterator[socket.socket]:
    """A connection to another process, which answers each byte with `size` bytes."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        sender = SPAWN.Process(target=send_on_request, args=(listener, size), daemon=True)
        sender.start()
        with socket.create_connection(listener.getsockname()) as connection:
            yield connection
        sender.join()


def read_rates(shape: tuple[int, ...], size: int, url: str, folder: str) -> dict[str, float]:
    """Bytes a second for one prompt's entries."""
    sizes = dict(
        zip(("num_layers", "num_qo_heads", "num_kv_heads", "head_dim"), shape, strict=True)
    )
    count = size // (4 * shape[0] * shape[2] * shape[3]) // 32 * 32
    cache = kvffi.PagedKVCache(**sizes, max_tokens=count, model_id="benchmark")
    bits = np.random.default_rng(0).integers(0, 0x7C00, (2, shape[0], count, *shape[2:]), np.uint16)
    prompt, stores = range(count + 1), [kvffi.open_store(url), kvffi.open_store(folder)]
    server, files = (kvffi.PrefixStore(cache, store) for store in stores)
    cache.add_sequence(0)
    cache.write(0, *bits.view(np.float16))
    server.publish(0, prompt)
    files.publish(0, prompt)
    keys, buffer = Chain(cache, list(prompt), "").keys, memoryview(bytearray(bits.nbytes))

    def restore(prefixes: kvffi.PrefixStore) -> None:
        cache.clear()
        workload.require(prefixes.add_sequence(0, tokens=prompt) == count, "an entry was missed")

    def receive() -> None:
        connection.send(b"?")
        rest = buffer
        while rest:
            rest = rest[connection.recv_into(rest, 0, socket.MSG_WAITALL) :]

    def get() -> None:
        total = sum(len(stores[0].get(key) or b"") for key in keys)
        workload.require(total > bits.nbytes, "an entry was missed")

    for prefixes in (server, files):
        restore(prefixes)
        same = np.array_equal([np.from_dlpack(x).view(np.uint16) for x in cache.read(0)], bits)
        workload.require(same, "the restored keys and values differ")
    with plain_tcp(bits.nbytes) as connection:
        receive()  # the first time includes the sender's start
        calls = {
            "tcp": receive,
            "get": get,
            "valkey": lambda: restore(server),
            "folder": lambda: restore(files),
        }
        return {name: bits.nbytes / x for name, x in timing.alternate(calls, budget=5).items()}


def read(mebibytes: int) -> None:
    print(f"\nGB/s for {mebibytes} MiB, and the share of plain TCP (target: 30%)\n")
    print("| Geometry | Plain TCP | Server, `get` | Server, into pages | Folder, into pages |")
    print("|---|---|---|---|---|")
    for name, shape in SHAPES.items():
        with ValkeyServer() as server, tempfile.TemporaryDirectory() as folder:
            rates = read_rates(shape, mebibytes << 20, server.url, folder)
        cells = {key: f"{rate / 1e9:.2f}" for key, rate in rates.items()}
        for key in ("get", "valkey"):
            cells[key] += f" ({rates[key] / rates['tcp']:.0%})"
        print(f"| {name} | {' | '.join(cells.values())} |", flush=True)


def ask(name: str, location: str | None, length: int, question: str) -> Answer:
    model = Model(name)
    prompt = model.chat.prompt(f"{workload.document(model, length)}\n\n{question}")
    prefixes = kvffi.PrefixStore(model.cache, kvffi.open_store(location)) if location else None
    return workload.answer(model, prompt, 32, prefixes=prefixes)


def answer(model: str, length: int, rounds: int) -> None:
    def in_new_process(location: str | None, question: str) -> Answer:
        with ProcessPoolExecutor(1, SPAWN) as pool:
            return pool.submit(ask, model, location, length, question).result()

    with ValkeyServer() as server, tempfile.TemporaryDirectory() as folder:
        locations = {"none": None, "folder": folder, "server": server.url}
        reports: dict[str, list[Report]] = {name: [] for name in locations}
        for location in (folder, server.url):
            in_new_process(location, "What is this text about?")
        for number in range(1, rounds + 1):
            # Each question is new to the store from its first word on.
            question, texts = f"{number}. According to the text, what is an object's identity?", []
            for name, location in locations.items():
                tokens, report = in_new_process(location, question)
                texts.append(tokens)
                reports[name].append(report)
            workload.require(all(text == texts[0] for text in texts), "a store changed the answer")
    seconds = {
        name: statistics.median(x.prefill_seconds for x in reports[name]) for name in reports
    }
    print(f"\nA new process on {model} (target: 15 times sooner)\n")
    print("| Store | Tokens reused | First token | Sooner by |\n|---|---|---|---|")
    for name, (report, *_) in reports.items():
        reused = f"{report.reused_tokens:,} of {report.prompt_tokens:,}"
        print(
            f"| {name} | {reused} | {seconds[name]:.3f} s | {seconds['none'] / seconds[name]:.1f} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("read", "answer"))
    parser.add_argument("--mebibytes", type=int, default=512)
    parser.add_argument("--model", default=workload.SMALL)
    parser.add_argument("--tokens", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print(f"{timing.processor()}, {len(timing.CORES)} cores")
    disturbance = timing.Disturbance()
    if arguments.only != "answer":
        read(arguments.mebibytes)
    if arguments.only != "read":
        answer(arguments.model, arguments.tokens, arguments.rounds)
    print(f"\nOther processes kept {disturbance.cores():.2f} cores busy.")


if __name__ == "__main__":
    main()
