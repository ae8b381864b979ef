"""Text on its way in from files and out to terminals."""

from __future__ import annotations

import codecs
import logging
import re
import sys
from pathlib import Path

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16's, which it starts with
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def printable(text: str, keep: str = "") -> str:
    """`text` with control characters spelled out, so that it cannot command a terminal."""
    return _CONTROL.sub(lambda m: m[0] if m[0] in keep else ascii(m[0])[1:-1], text)


def error_line(message: str) -> str:
    """`message` made printable, and without the password of any URL that it repeats."""
    return printable(re.sub(r"(?<=://)\S*(?=@)|(?<=password=)[^&\s']*", "***", message))


def decode(data: bytes, source: str) -> str:
    """Text as editors save it, with its line ends made ``\\n``."""
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8-sig")
    refusal = ValueError(f"{source} is not text in UTF-8 or UTF-16; save it as UTF-8")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        if encoding != "utf-8-sig" or b"\0" in data:
            raise refusal from None
        text = data.decode("cp1252", errors="replace")
        logging.getLogger(__name__).warning(
            "%s is not UTF-8, so it is read as Windows-1252", printable(source)
        )
    if "\0" in text:
        raise refusal
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(name: str) -> str:
    """A text file, or standard input for ``-``."""
    if name == "-":
        return decode(sys.stdin.buffer.read(), "the input")
    return decode(Path(name).expanduser().read_bytes(), name)
