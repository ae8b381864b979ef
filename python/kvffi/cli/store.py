"""Show what a store holds, and how much of it a prompt can reach."""

from __future__ import annotations

import argparse
import dataclasses
import json

from ..stores import open_store
from ..stores._locations import check_shared
from ..stores._ranks import RankingStore
from ..stores._survey import Survey, survey
from ._text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    parser.add_argument("store", metavar="DIR_OR_URL", help="a folder, or valkey://HOST:PORT")
    parser.add_argument("--json", action="store_true", help="print the numbers as JSON")


def _lines(name: str, found: Survey, entries: int, size: int, reachable: int) -> list[str]:
    limit = "no limit" if found.limit is None else f"a limit of {found.limit:,}"
    share = f" ({reachable / size:.0%})" if size else ""
    lines = [
        f"{name}: {entries:,} entries in {size:,} bytes, with {limit}",
        f"  reachable from the head of a prefix: {reachable:,} bytes{share}",
    ]
    for model, own in found.models.items():
        lines.append(
            f"  model {model}: {own.bytes:,} bytes; {own.reachable_tokens:,} of {own.tokens:,} "
            f"tokens reachable, in {own.prefixes:,} prefix{'' if own.prefixes == 1 else 'es'}"
        )
    if found.other_entries:
        lines.append(f"  other entries: {found.other_entries:,}, in {found.other_bytes:,} bytes")
    return lines


def run(arguments: argparse.Namespace) -> None:
    """Read every entry's header, and change nothing."""
    check_shared(arguments.store)
    with open_store(arguments.store) as store:
        assert isinstance(store, RankingStore)
        found = survey(store)
    models = found.models.values()
    entries = found.other_entries + sum(own.entries for own in models)
    size = found.other_bytes + sum(own.bytes for own in models)
    reachable = sum(own.reachable_bytes for own in models)
    if arguments.json:
        totals = {"entries": entries, "bytes": size, "reachable_bytes": reachable}
        print(json.dumps({"store": str(store), **totals, **dataclasses.asdict(found)}))
        return
    for line in _lines(str(store), found, entries, size, reachable):
        print(printable(line))
