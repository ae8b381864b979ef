"""Show how many tokens of a model's cache fit in memory, for each storage type."""

from __future__ import annotations

import argparse
import json
from collections.abc import Mapping
from typing import Any

from .. import _ffi
from . import _options

_TYPES = (("float32",) * 2, ("float16",) * 2, ("q8", "q8"), ("q8", "q4"), ("q4", "q4"))
_PAGE_SIZE = 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    add = parser.add_argument
    add("model", nargs="?", metavar="MODEL", help="a hub name, a folder or a config.json")
    add("--model", dest="model_option", metavar="MODEL", help=argparse.SUPPRESS)
    add("--memory", type=_options.size, default="1GiB", metavar="SIZE", help="for the cache (1GiB)")
    add("--json", action="store_true", help="print JSON instead of a table")


def _rows(config: Mapping[str, Any], memory: int) -> list[dict[str, Any]]:
    from ..llm.config import Geometry

    text_config = config.get("text_config")  # a multimodal model nests its language model
    config = text_config if isinstance(text_config, Mapping) else config
    if config.get("kv_lora_rank"):
        raise ValueError("this model uses latent attention (MLA), which plan does not size")
    shape = Geometry.parse(config)
    rows = []
    for k, v in _TYPES:
        size = _ffi.get("kvffi._bytes_per_token")(
            shape.layers, shape.kv_heads, shape.head_dim, k, v
        )
        tokens = memory // (size * _PAGE_SIZE) * _PAGE_SIZE
        name = k if k == v else f"{k},{v}"
        rows.append({"kv_dtype": name, "bytes_per_token": size, "tokens": tokens})
    return rows


def run(arguments: argparse.Namespace) -> None:
    """Print a row for each storage type."""
    from ..llm.checkpoint import find_config, read_json

    name = arguments.model or arguments.model_option or _options.DEFAULT_MODEL
    rows = _rows(read_json(find_config(name)), arguments.memory)
    if arguments.json:
        print(json.dumps(rows, indent=2))
        return
    heading = f"tokens in {arguments.memory / 2**20:,.6g} MiB"
    print(f"kv_dtype  bytes per token  {heading}")
    for row in rows:
        size, tokens = row["bytes_per_token"], row["tokens"]
        print(f"{row['kv_dtype']:8}  {size:15,}  {tokens:{len(heading)},}")
