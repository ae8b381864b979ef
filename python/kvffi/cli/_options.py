"""Options that several commands share."""

from __future__ import annotations

import argparse
import os
import re
from collections.abc import Callable
from fractions import Fraction

from .. import _native
from ..stores import Store, open_store
from ..stores._locations import check_shared

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def whole_number(least: int, most: int | None = None) -> Callable[[str], int]:
    """An argument type for integers in a range."""

    def parse(text: str) -> int:
        grouped = re.fullmatch(r"\d{1,3}(,\d{3})+", text)
        try:
            value = int(text.replace(",", "") if grouped else text)
        except ValueError:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number") from None
        if value < least or (most is not None and value > most):
            bounds = f"at least {least}" if most is None else f"from {least} to {most}"
            raise argparse.ArgumentTypeError(f"must be {bounds}, not {value}")
        return value

    return parse


def kv_dtype(text: str) -> str | tuple[str, str]:
    """An argument type for one storage type, or one for keys and one for values."""
    names = re.findall(r"[^\s,/:()'\"]+", text)
    if len(names) not in (1, 2):
        raise argparse.ArgumentTypeError(f"{text!r} is neither a type, as q8, nor two, as q8,q4")
    return str(names[0]) if len(names) == 1 else (names[0], names[1])


def device(text: str) -> str:
    """An argument type for a device."""
    if not re.fullmatch(r"cpu|cuda(:[0-9]{1,4})?", name := text.strip().lower()):
        raise argparse.ArgumentTypeError(f"{text!r} is not cpu, cuda or cuda:N")
    return name


def size(text: str) -> int:
    """An argument type for a number of bytes."""
    pattern = r"\s*(\d+\.?\d*|\.\d+)\s*([kmgt]?)(i?)(b?)\s*"
    match = re.fullmatch(pattern, text.replace("_", ""), re.IGNORECASE)
    if match is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 512MiB, 1.5GB or 8G")
    number, prefix, binary, unit = match.groups()
    base = 1000 if unit and not binary else 1024
    return int(Fraction(number) * base ** " kmgt".index(prefix.lower() or " "))


def seconds(text: str) -> float:
    """An argument type for a time."""
    try:
        value = float(text.strip().removesuffix("s"))
    except ValueError:
        value = -1
    if not 0 <= value < 1e9:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds")
    return value


def add_prompt(parser: argparse.ArgumentParser) -> None:
    """Add the prompt and ``--file``."""
    add = parser.add_argument
    add("prompt", nargs="?", default="", metavar="PROMPT")
    add("--file", help="a text to put before the prompt; - for standard input")


def add_model(parser: argparse.ArgumentParser) -> None:
    """Add ``--model``."""
    parser.add_argument(
        "--model", default=DEFAULT_MODEL, help="a hub name or a folder (%(default)s)"
    )


def add_sampling(parser: argparse.ArgumentParser) -> None:
    """Add the options that shape an answer."""
    add, number = parser.add_argument, whole_number
    add("--max-tokens", type=number(1), default=512, metavar="N", help="default: %(default)s")
    add("--temperature", type=float, default=0.0, metavar="T", help="default: 0, greedy")
    add("--top-p", type=float, default=1.0, metavar="P", help="default: 1")
    add("--seed", type=number(0), metavar="N", help="makes sampling repeatable")


def add_kv_dtype(parser: argparse.ArgumentParser) -> None:
    """Add ``--kv-dtype``, for a command that computes a prompt."""
    parser.add_argument(
        "--kv-dtype",
        type=kv_dtype,
        metavar="TYPE",
        help="a float type, q8, q4, r4, r3, r2, or a pair as r3,r2",
    )


def add_threads(parser: argparse.ArgumentParser) -> None:
    """Add ``--threads``."""
    parser.add_argument(
        "--threads",
        type=whole_number(1, 1024),
        metavar="N",
        help="default: TVM_NUM_THREADS, or every core that affinity and the CPU quota allow",
    )


def add_store(add: Callable[..., object]) -> None:
    """Add ``--store`` and ``--store-limit`` to a parser or a group."""
    add("--store", metavar="DIR_OR_URL", help="a folder, or valkey://HOST:PORT or redis://...")
    add("--store-limit", type=size, metavar="SIZE", help="a folder's; at first 10GiB")


def store_of(arguments: argparse.Namespace) -> Store | None:
    """Open the store that those two options name, if any."""
    if arguments.store is None:
        if arguments.store_limit is not None:
            raise ValueError("--store-limit needs --store")
        return None
    check_shared(arguments.store)
    return open_store(arguments.store, max_bytes=arguments.store_limit)


def add_request(parser: argparse.ArgumentParser) -> None:
    """Add what both sides of a hand-off must agree on."""
    add, number = parser.add_argument, whole_number(0, 2**64 - 1)
    add("--store", required=True, metavar="DIR_OR_URL", help="a folder, or valkey://HOST:PORT")
    add("--request", required=True, type=number, metavar="N", help="names the request")
    add_model(parser)
    add_threads(parser)


def add_timeout(add_argument: Callable[..., object]) -> None:
    """Add ``--timeout`` to a parser or a group."""
    add_argument(
        "--timeout",
        type=seconds,
        default=300,
        metavar="SECONDS",
        help="how long to wait for the other side (%(default)s)",
    )


def use_threads(count: int | None, workers: int = 1) -> None:
    """Divide the threads among this machine's workers. TVM would give each half of the cores."""
    if count is None:
        chosen = os.environ.get("TVM_NUM_THREADS", "")
        count = int(chosen) if chosen.isdecimal() and int(chosen) > 0 else _native.usable_cores()
    os.environ["TVM_NUM_THREADS"] = str(max(1, count // workers))
    # TVM pins its threads to the first cores, whoever else is there and whatever taskset said.
    os.environ.setdefault("TVM_BIND_THREADS", "0")
