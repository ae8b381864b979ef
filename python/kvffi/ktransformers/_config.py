"""The configuration that a dump needs beside it, and the places in the file that follow from it."""

from __future__ import annotations

import dataclasses
import json
import numbers
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from ..errors import SnapshotError

ConfigLike: TypeAlias = Mapping[str, Any] | str | os.PathLike[str]

GROUP = 32  # values that share a Q4_0 scale
GROUP_BYTES = 18
LENGTH_BYTES = 4
NO_PAYLOAD = (
    "KTransformers leaves the keys and values out of a Q8_0 dump, so it holds nothing to load; "
    "dump the cache as F16 or Q4_0"
)

_LARGEST_FILE = 1 << 20
# Each value with its number in KTransformers' enum, and its other names.
_CHOICES = {
    "kv_type": {"F16": ("1", "FP16", "FLOAT16", "HALF"), "Q4_0": ("2",), "Q8_0": ("8",)},
    "anchor_type": {
        "FIXED": ("0", "FIXED_ANCHOR"),
        "DYNAMIC": ("1",),
        "QUEST": ("2",),
        "BLOCK_MEAN": ("3",),
        "BLOCK_MAX": ("4",),
    },
}
_STRING = r'("(?:[^"\\]|\\.)*"?)'


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """The fields of KTransformers' `KVCacheConfig` that shape the file."""

    layer_num: int
    kv_head_num: int
    q_head_num: int
    head_dim: int
    block_len: int
    anchor_num: int
    max_block_num: int
    kv_type: str
    anchor_type: str | None = None  # only writing needs it

    @property
    def tile_bytes(self) -> int:
        values = self.block_len * self.head_dim
        return {"F16": 2 * values, "Q4_0": values // GROUP * GROUP_BYTES, "Q8_0": 0}[self.kv_type]

    def blocks(self, tokens: int) -> int:
        return -(-tokens // self.block_len)

    def anchors_at(self, layer: int, block: int) -> int:
        size = 2 * self.anchor_num * self.q_head_num * self.head_dim
        return LENGTH_BYTES + (layer * self.max_block_num + block) * size

    def tiles_at(self, tokens: int, layer: int, head: int, block: int) -> int:
        blocks, pair = self.blocks(tokens), 2 * self.tile_bytes
        layer_bytes = blocks * (self.kv_head_num * pair + 2 * self.block_len * self.q_head_num)
        start = self.anchors_at(self.layer_num, 0)
        return start + layer * layer_bytes + (head * blocks + block) * pair

    def importance_at(self, tokens: int, layer: int, block: int) -> int:
        start = self.tiles_at(tokens, layer, self.kv_head_num, 0)
        return start + 2 * block * self.block_len * self.q_head_num

    def file_bytes(self, tokens: int) -> int:
        return self.tiles_at(tokens, self.layer_num, 0, 0)


def read_config(config: ConfigLike) -> Config:
    """Checks a mapping, or the JSON file at a path. Fields that no dump needs are ignored."""
    if isinstance(config, str | os.PathLike):
        config = _read_json(os.path.expanduser(config))
    elif not isinstance(config, Mapping):
        raise TypeError(f"config must be a mapping or a path, but is {type(config).__name__}")
    fields = _find_fields(config)
    needed = [own.name for own in dataclasses.fields(Config) if own.default is dataclasses.MISSING]
    if missing := [name for name in needed if name not in fields]:
        raise ValueError(f"the config lacks {', '.join(missing)}; a dump does not record them")
    result = Config(**fields)
    if result.kv_type == "Q8_0":
        raise SnapshotError(NO_PAYLOAD)
    if result.q_head_num % result.kv_head_num:
        raise ValueError("the config's q_head_num must be a multiple of its kv_head_num")
    if result.kv_type == "Q4_0" and (result.head_dim % GROUP or result.block_len % GROUP):
        raise ValueError(f"Q4_0 needs a head_dim and a block_len that are multiples of {GROUP}")
    return result


def _read_json(path: str) -> Mapping[str, Any]:
    with open(path, "rb") as file:
        data = file.read(_LARGEST_FILE + 1)
    if len(data) > _LARGEST_FILE:
        raise ValueError(f"{path} is over 1 MiB, so it is not a config")
    text = data.decode(json.detect_encoding(data), errors="replace")
    text = text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")
    # Comments and trailing commas become spaces, so that errors keep their line and column.
    for extra in (r"(?://|#)[^\n]*|/\*.*?(?:\*/|\Z)", r",(?=\s*[]}])"):
        text = re.sub(f"(?s){_STRING}|{extra}", lambda m: m[1] or re.sub(".", " ", m[0]), text)
    try:
        parsed = json.loads(text, object_pairs_hook=_Pairs, strict=False)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the config {path} is not valid JSON: {error}") from None
    if not isinstance(parsed, Mapping):
        raise ValueError(f"the config {path} must hold one JSON object, in braces")
    return parsed


class _Pairs(dict[str, Any]):
    """A JSON object that remembers repeated names, where `dict` would keep the last in silence."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.pairs = pairs


def _find_fields(config: Mapping[str, Any]) -> dict[str, Any]:
    """The fields at the top, or else those of the one section that has them."""
    levels = [config]
    while levels:
        found = [level for level in levels if any(_plain(key) == "LAYERNUM" for key in level)]
        if len(found) > 1:
            raise ValueError("the config has several sections with a layer_num; pass just one")
        if found:
            return _fields(found[0])
        levels = [x for level in levels for x in level.values() if isinstance(x, Mapping)]
    return _fields(config)


def _fields(section: Mapping[str, Any]) -> dict[str, Any]:
    names = {_plain(field.name): field.name for field in dataclasses.fields(Config)}
    pairs: Iterable[tuple[str, Any]] = getattr(section, "pairs", section.items())
    fields: dict[str, Any] = {}
    for key, given in pairs:
        if (name := names.get(_plain(key))) is None or given is None:
            continue
        value = _choice(name, given) if name in _CHOICES else _size(name, given)
        if fields.setdefault(name, value) != value:
            raise ValueError(f"the config gives {name} twice: as {fields[name]} and as {value}")
    return fields


def _plain(name: object) -> str:
    return re.sub(r"[\s_-]", "", str(name)).upper()


def _size(name: str, given: object) -> int:
    numeric = isinstance(given, str | numbers.Real) and not isinstance(given, bool)
    # "1.000" could be one or a thousand, so text may have just the one zero that Python prints.
    match = re.fullmatch(r"\+?(\d{1,10})(\.0)?", str(given).strip()) if numeric else None
    if not match or not 0 < int(match[1]) < 2**31:
        raise ValueError(f"the config's {name} must be a positive 32-bit integer, but is {given!r}")
    return int(match[1])


def _choice(name: str, given: object) -> str:
    # As in "FP16", ggml_type.FP16, GGML_TYPE_F16, "<AnchorType.QUEST: 2>" or the bare number.
    text = str(getattr(given, "name", given)).strip().removesuffix(".0")
    word = _plain(re.sub(r"^<?(\w+(\.|::))*|: \d+>$", "", text)).removeprefix("GGMLTYPE")
    for choice, others in _CHOICES[name].items():
        if word in map(_plain, (choice, *others)):
            return choice
    known = ", ".join(choice for choice in _CHOICES[name] if choice != "Q8_0")
    raise ValueError(f"the config's {name} must be one of {known}, but is {given!r}")
