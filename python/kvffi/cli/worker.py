"""Join a `kvffi generate --listen` session as one of its workers."""

from __future__ import annotations

import argparse
import sys

from . import _options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    parser.add_argument("address", metavar="[HOST:]PORT", help="where the controller listens")
    _options.add_threads(parser)
    _options.add_timeout(parser.add_argument)


def run(arguments: argparse.Namespace) -> None:
    """Serve until the controller ends the session."""
    _options.use_threads(arguments.threads)

    from ..disco.mpi import check_installed
    from ..disco.sockets import join, parse_address

    host, port = parse_address(arguments.address)
    check_installed()  # before it says that it waits
    print(f"waiting for the controller at {host}:{port}", file=sys.stderr)
    join(f"{host}:{port}", timeout=arguments.timeout)
