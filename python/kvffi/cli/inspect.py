"""Describe a snapshot, and verify its checksums."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import re
from typing import Any

from .. import _snapshot
from ._text import printable

_TEXT_FIELD = re.compile("model_id|salt|.*_crc32c")  # even when they look like numbers
_NUMBER = r"-?\d{1,20}(\.\d+)?(e[-+]?\d{1,2})?"
_LONGEST_LIST = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    parser.add_argument("file", metavar="FILE", help="a snapshot, or an entry of a folder store")
    parser.add_argument("--json", action="store_true", help="print every field, as JSON")


def _typed(field: str, text: str) -> Any:
    """Safetensors keeps all metadata as text."""
    numeric = re.fullmatch(rf"{_NUMBER}|\[[-+\d.e,]*\]", text) and not _TEXT_FIELD.fullmatch(field)
    with contextlib.suppress(ValueError):
        return json.loads(text) if numeric else text
    return text


def _brief(value: Any) -> str:
    if isinstance(value, list) and len(value) > _LONGEST_LIST:
        return f"{str(value[:_LONGEST_LIST])[:-1]}, ...] ({len(value):,} in all)"
    return str(value) or '""'


def run(arguments: argparse.Namespace) -> None:
    """Print what the file holds. A damaged one is an error."""
    found = _snapshot.describe(os.path.expanduser(arguments.file))
    metadata = {field: _typed(field, text) for field, text in sorted(found["metadata"].items())}
    if arguments.json:
        print(json.dumps({"file": arguments.file, "verified": True, **found, "metadata": metadata}))
        return
    rows = [(field, _brief(value)) for field, value in metadata.items() if "crc32c" not in field]
    for name, tensor in sorted(found["tensors"].items()):
        rows.append((f"tensor {name}", f"{tensor['dtype']} {tensor['shape']}"))
    print(printable(f"{arguments.file}: {found['bytes']:,} bytes, checksums verified"))
    width = max(len(name) for name, _ in rows)
    for name, value in rows:
        print(printable(f"  {name:{width}}  {value}"))
