"""The keys of a prefix's entries, for those who write them and the survey that reads them."""

from __future__ import annotations

import hashlib
import re
import struct

MAIN_KEY = re.compile(r"prefix:([0-9a-f]{64})(/\d+)?")  # what `main_key` gives, with its digest


def next_digest(digest: bytes, packed_tokens: bytes, late_window: int | None) -> bytes:
    """An entry's digest, from that of the entry before it. The window counts once it matters."""
    late = b"" if late_window is None else struct.pack("<q", late_window)
    return hashlib.sha256(digest + packed_tokens + late).digest()


def main_key(digest: bytes, place: int | None = None) -> str:
    """An entry of a run has the digest of the run's last, and its own place."""
    return f"prefix:{digest.hex()}" + ("" if place is None else f"/{place}")


def group_key(key: str, first_layer: int | None) -> str:
    """Where an entry's window group lies, or with None its recurrent states."""
    return f"{key}/states" if first_layer is None else f"{key}/layer/{first_layer}"
