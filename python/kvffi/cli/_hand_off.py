"""Options that ``prefill`` and ``decode`` share."""

from __future__ import annotations

import argparse

from . import _options


def seconds(text: str) -> float:
    """An argument type for a time."""
    try:
        value = float(text.strip().removesuffix("s"))
    except ValueError:
        value = -1
    if not 0 <= value < 1e9:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds")
    return value


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add what both sides must agree on."""
    add, number = parser.add_argument, _options.whole_number(0, 2**64 - 1)
    add("--store", required=True, metavar="DIR_OR_URL", help="a folder, or valkey://HOST:PORT")
    add("--request", required=True, type=number, metavar="N", help="names the request")
    _options.add_model(parser)
    _options.add_threads(parser)
