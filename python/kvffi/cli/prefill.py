"""Compute a prompt, and leave it in a store for `kvffi decode`."""

from __future__ import annotations

import argparse
import sys
import time

from .. import RequestKey, Transfer
from ..stores._locations import check_shared
from . import _options
from ._conversation import read_message


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    _options.add_prompt(parser)
    _options.add_request(parser)
    _options.add_kv_dtype(parser)
    parser.add_argument(
        "--ttl",
        type=_options.seconds,
        default=600,
        metavar="SECONDS",
        help="how long the store keeps the request (%(default)s)",
    )


def run(arguments: argparse.Namespace) -> None:
    """Send the request, and report on standard error."""
    check_shared(arguments.store)
    message, key = read_message(arguments), RequestKey(arguments.request)
    transfer = Transfer(arguments.store, ttl=arguments.ttl)
    _options.use_threads(arguments.threads)

    from ..llm.hand_off import prefill
    from ..llm.model import Model

    model = Model(arguments.model, kv_dtype=arguments.kv_dtype)
    prompt, started = model.chat.prompt(message), time.perf_counter()
    prefill(model, transfer, key, prompt)
    elapsed = time.perf_counter() - started
    print(f"{key}: {len(prompt):,} tokens computed and sent in {elapsed:.2f} s", file=sys.stderr)
