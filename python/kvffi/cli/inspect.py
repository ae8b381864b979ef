"""Describe a snapshot, and verify its checksums."""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import os
import re
from pathlib import Path
from typing import Any

from .. import _snapshot
from ..stores._ledger import ENTRY_NAME
from ._text import printable

_TEXT_FIELD = re.compile("model_id|salt|.*_crc32c")  # even when they look like numbers
_NUMBER = r"-?\d{1,20}(\.\d+)?(e[-+]?\d{1,2})?"
_LONGEST_LIST = 8
_MOST_DIGITS = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    about = "a snapshot, a sharded snapshot's folder, or an entry of a folder store"
    parser.add_argument("file", metavar="FILE", help=about)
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


def _describe_number(path: Path) -> dict[str, Any] | None:
    """Two kinds of a store's entries are no containers, but a number as text."""
    if not (ENTRY_NAME.fullmatch(path.name) and path.is_file()):
        return None
    with path.open("rb") as file:
        text = file.read(_MOST_DIGITS + 1)
    if not text.isdigit() or len(text) > _MOST_DIGITS:
        return None
    metadata = {"content": "a run's length or a hand-off's ticket", "number": int(text)}
    return {"verified": False, "bytes": len(text), "metadata": metadata, "tensors": {}}


def _describe_container(path: Path) -> dict[str, Any]:
    found = _snapshot.describe(path)
    metadata = {field: _typed(field, text) for field, text in sorted(found["metadata"].items())}
    return {"verified": True, **found, "metadata": metadata}


def _describe_sharded(folder: Path) -> dict[str, Any]:
    """Each worker saves on its own machine, so the folder may have only some of the parts."""
    from ..disco.cache import read_manifest

    manifest = read_manifest(folder)
    files = sorted(folder.glob(_snapshot.worker_file("*", manifest["generation"])))
    parts = [{"file": str(file), **_describe_container(file)} for file in files]
    workers = math.prod(map(int, re.findall(r"\d{1,9}", str(manifest.get("split")))))
    return {
        "verified": len(parts) == workers,
        "bytes": sum(part["bytes"] for part in parts),
        "metadata": {**manifest, "parts_here": f"{len(parts)} of {workers}"},
        "tensors": {},
        "parts": parts,
    }


def _print(found: dict[str, Any]) -> None:
    fields = found["metadata"].items()
    rows = [(field, _brief(value)) for field, value in fields if "crc32c" not in field]
    for name, tensor in sorted(found["tensors"].items()):
        rows.append((f"tensor {name}", f"{tensor['dtype']} {tensor['shape']}"))
    verdict = "checksums verified" if found["verified"] else "not verified"
    print(printable(f"{found['file']}: {found['bytes']:,} bytes, {verdict}"))
    width = max(len(name) for name, _ in rows)
    for name, value in rows:
        print(printable(f"  {name:{width}}  {value}"))
    for part in found.get("parts", ()):
        _print(part)


def run(arguments: argparse.Namespace) -> None:
    """Print what the file holds. A damaged one is an error."""
    path = Path(os.path.expanduser(arguments.file))
    if (path / _snapshot.MANIFEST).is_file():
        found = _describe_sharded(path)
    else:
        found = _describe_number(path) or _describe_container(path)
    found = {"file": arguments.file, **found}
    if arguments.json:
        print(json.dumps(found))
    else:
        _print(found)
