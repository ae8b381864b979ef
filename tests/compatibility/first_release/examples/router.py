"""A router with two workers: one computes prompts while the other writes answers.

    python examples/router.py "What is a KV cache?" "Name three colours."

Only request numbers and text pass through the router. Keys and values go through the store.
"""

from __future__ import annotations

import argparse
import multiprocessing
import secrets
import tempfile
from concurrent.futures import ProcessPoolExecutor

import kvffi
from kvffi.llm import hand_off
from kvffi.llm.model import Model

model: Model
transfer: kvffi.Transfer


def start_worker(name: str, store: str) -> None:
    global model, transfer
    model, transfer = Model(name), kvffi.Transfer(store)


def prefill(key: kvffi.RequestKey, message: str) -> None:
    hand_off.prefill(model, transfer, key, model.chat.prompt(message))


def decode(key: kvffi.RequestKey, max_tokens: int) -> str:
    return "".join(model.chat.stream(hand_off.decode(model, transfer, key, max_tokens)))


def route(messages: list[str], name: str, store: str, max_tokens: int) -> list[str]:
    spawn = multiprocessing.get_context("spawn")
    with (
        ProcessPoolExecutor(1, spawn, start_worker, (name, store)) as prefiller,
        ProcessPoolExecutor(1, spawn, start_worker, (name, store)) as decoder,
    ):
        keys = [kvffi.RequestKey(secrets.randbits(64)) for _ in messages]
        try:
            answers = []
            for key, message in zip(keys, messages, strict=True):
                prefiller.submit(prefill, key, message).result()
                answers.append(decoder.submit(decode, key, max_tokens))
            return [answer.result() for answer in answers]
        finally:
            for key in keys:  # after a failure, do not leave them to expire
                kvffi.Transfer(store).cancel(key)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Answer messages with two workers.")
    parser.add_argument("messages", nargs="+")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--store", help="a folder or valkey://HOST:PORT; by default, temporary")
    parser.add_argument("--max-tokens", type=int, default=64)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        location = options.store or folder
        for text in route(options.messages, options.model, location, options.max_tokens):
            print(text, end="\n\n")
