"""SmolLM2-135M on Disco workers: their shares of memory, and what each kind of session costs."""

from __future__ import annotations

import argparse
import contextlib
import functools
import json
import os
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import timing

timing.use_threads(1)  # for every worker, and for the single process that they are compared with

import numpy as np  # noqa: E402
import tvm_ffi  # noqa: E402

from kvffi.disco.session import KINDS, Session  # noqa: E402
from kvffi.llm.model import Model  # noqa: E402
from workload import SMALL, answer, decode_rate, require  # noqa: E402

CALLS = 200


@tvm_ffi.register_global_func("benchmark.layer_bytes", override=True)
def layer_bytes(params: Any) -> str:
    """A worker's weights apart from the first, which is the embedding."""
    return json.dumps([sum(np.from_dlpack(p).nbytes for p in params[1:] if p is not None), "bytes"])


@tvm_ffi.register_global_func("benchmark.all_reduce", override=True)
def all_reduce(row: Any) -> float:
    """The seconds of one all-reduce, without the controller's part."""
    reduce = functools.partial(
        tvm_ffi.get_global_func("runtime.disco.allreduce"), row, tvm_ffi.Shape((0,)), True, row
    )
    return statistics.median(timing.time_once(reduce) for _ in range(CALLS))


@contextlib.contextmanager
def opened(kind: str, shards: int, stages: int) -> Iterator[Session]:
    port, workers = None, []
    if kind == "socket":
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        command = [sys.executable, "-m", "kvffi", "worker", str(port)]
        environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent)}
        for _ in range(shards * stages - 1):
            workers.append(subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL))
    try:
        with Session(shards=shards, stages=stages, kind=kind, address=port) as session:
            session.import_module(Path(__file__).stem)
            yield session
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()


def row(single: Model, session: Session) -> str:
    model, workers = Model(SMALL, session=session), session.shards * session.stages
    held = [json.loads(text)[0] for text in session.gather("benchmark.layer_bytes", model.params)]
    weights = max(held) * workers / json.loads(layer_bytes(single.params))[0]
    cache = max(stats.bytes_per_token for stats in model.cache.stats()) * workers

    prompt, steps = single.chat.prompt("Write a story about a robot."), {single: [], model: []}
    for _ in range(3):
        texts = []
        for each, times in steps.items():
            text, report = answer(each, prompt, 24)
            texts.append(text)
            times.append(1e3 / decode_rate(report))
        require(texts[0] == texts[1], "the workers' text differs")
    alone, split = (statistics.median(times) for times in steps.values())

    started = time.perf_counter()
    for _ in range(CALLS):
        session.call("runtime.disco.worker_id")
    call = (time.perf_counter() - started) / CALLS
    reduction = ""
    if session.shards > 1:
        zeros = model.table.empty([model.config.hidden], "float32")
        reduction = f"{session.call('benchmark.all_reduce', zeros) * 1e6:.0f}"
    split_name = f"{session.shards} shards" if session.shards > 1 else f"{session.stages} stages"
    return (
        f"| {split_name} | {session.kind} | {weights:.1%} "
        f"| {cache / single.cache.stats().bytes_per_token:.1%} | {call * 1e6:.0f} | {reduction} "
        f"| {alone:.1f} | {split:.1f} | {split - alone:+.1f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    kinds, single = parser.parse_args().kinds, Model(SMALL)
    lines = []
    for shards, stages in ((1, 2), (3, 1)):
        for kind in kinds:
            with opened(kind, shards, stages) as session:
                lines.append(row(single, session))
    print(f"{timing.processor()}, {len(timing.CORES)} cores, one thread a worker\n")
    print(
        "| Split | Session | Weights, of its share | Cache, of its share | Call, µs "
        "| All-reduce, µs | One process, ms a token | Split, ms a token | Difference |"
    )
    print("|---" * 9 + "|", *lines, sep="\n")


if __name__ == "__main__":
    main()
