"""Give a snapshot other storage types, or convert it to or from a KTransformers dump."""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Iterable

from .. import PagedKVCache, Rope, _native, _snapshot, ktransformers
from ..ktransformers import _file
from ..ktransformers._config import read_config
from . import _losses, _options
from ._losses import Metadata
from ._text import printable

_IDENTITY_OPTIONS = ("model_id", "dtype", "rope_theta")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    add, path = parser.add_argument, os.path.expanduser
    add("source", type=path, metavar="SOURCE", help="a snapshot or a dump")
    add("target", type=path, metavar="TARGET", help="with --config, written in the other format")
    add("--config", type=path, metavar="JSON", help="the KTransformers cache's")
    add("--kv-dtype", type=_options.kv_dtype, metavar="TYPE", help="a new snapshot's, as q8,q4")
    about = "A dump does not record these. They must match the cache that will load the snapshot."
    add = parser.add_argument_group("for a snapshot of a dump", about).add_argument
    add("--model-id", metavar="ID", help="default: none")
    add("--dtype", metavar="TYPE", help="float16 (the default), bfloat16 or float32")
    add("--rope-theta", type=float, metavar="THETA", help="default: the cache applies no RoPE")


def _is_snapshot(path: str) -> bool:
    """Safetensors starts with a small 64-bit length and JSON. A dump has no mark of its own."""
    with _file.opened(path) as file:
        return os.pread(file, 6, 4) == b'\0\0\0\0{"'


def _refuse_options(arguments: argparse.Namespace, names: Iterable[str]) -> None:
    for name in names:
        if getattr(arguments, name) is not None:
            option = f"--{name.replace('_', '-')}"
            raise ValueError(f"{option} is for making a snapshot, but the source is one already")


def _whole_sequence(path: str) -> Metadata:
    """The metadata of a file, unless it is only a part of a sequence."""
    fields: Metadata = _snapshot.describe(path)["metadata"]
    layers = fields.get("layer_begin"), fields.get("layer_end")
    if fields.get("content") != "sequence" or layers != ("0", fields.get("num_layers")):
        raise ValueError(f"{path} is a part of a hand-off; pull that into a cache, and save it")
    if fields.get("start") != "0":
        raise ValueError(
            f"{path} lacks its sequence's first tokens, as a store's entry does; get the prompt "
            "from the store into a cache, and save it"
        )
    return fields


def _report(target: str, kind: str, tokens: int, losses: Iterable[str]) -> None:
    for line in (f"{target}: a {kind} of {tokens:,} tokens", *(f"  {loss}" for loss in losses)):
        print(printable(line), file=sys.stderr)


def _to_other_storage(arguments: argparse.Namespace) -> None:
    _refuse_options(arguments, _IDENTITY_OPTIONS)
    if (types := arguments.kv_dtype) is None:
        raise ValueError("give --kv-dtype to make another snapshot, or --config to make a dump")
    source = _whole_sequence(arguments.source)
    kv_dtype = types if isinstance(types, str) else ",".join(types)
    cache = _native.open_file(os.fsencode(arguments.source), kv_dtype)
    tokens = json.loads(source.get("tokens", "null"))
    cache.save(0, arguments.target, tokens=tokens, salt=source.get("salt", ""))
    losses = _losses.in_snapshot(source, _snapshot.describe(arguments.target)["metadata"])
    _report(arguments.target, "snapshot", cache.length(0), losses)


def _to_dump(arguments: argparse.Namespace) -> None:
    _refuse_options(arguments, (*_IDENTITY_OPTIONS, "kv_dtype"))
    source, config = _whole_sequence(arguments.source), read_config(arguments.config)
    cache = _native.open_file(os.fsencode(arguments.source), None)
    if "layer_starts" in source:
        raise ValueError(
            f"{arguments.source} lacks the tokens that its window layers have freed, but a "
            "KTransformers dump has all tokens of every layer"
        )
    ktransformers.dump(cache, 0, arguments.target, vars(config))
    losses = _losses.in_dump(source, config.kv_type, cache.importance(0) is not None)
    _report(arguments.target, "KTransformers dump", cache.length(0), losses)


def _to_snapshot(arguments: argparse.Namespace) -> None:
    if arguments.config is None:
        raise ValueError(f"{arguments.source} is no snapshot; if it is a dump, give --config")
    config = read_config(arguments.config)
    with _file.reading(arguments.source, config) as source:
        tokens = source.tokens
    cache = PagedKVCache(
        num_layers=config.layer_num,
        num_qo_heads=config.q_head_num,
        num_kv_heads=config.kv_head_num,
        head_dim=config.head_dim,
        max_tokens=max(tokens, 1),
        dtype=arguments.dtype or "float16",
        kv_dtype=arguments.kv_dtype,
        model_id=arguments.model_id or "",
        rope=None if arguments.rope_theta is None else Rope(theta=arguments.rope_theta),
    )
    ktransformers.load(cache, 0, arguments.source, vars(config))
    cache.save(0, arguments.target)
    losses = _losses.from_dump(cache.config["dtype"], _losses.storage(cache.config))
    _report(arguments.target, "snapshot", tokens, losses)


def run(arguments: argparse.Namespace) -> None:
    """Write the target, whole or not at all, and say what it does not keep of the source."""
    if os.path.isfile(os.path.join(arguments.source, _snapshot.MANIFEST)):
        raise ValueError(f"{arguments.source} is a sharded snapshot; convert each worker's file")
    is_snapshot = _is_snapshot(arguments.source)
    for name, path in ("source", arguments.source), ("config", arguments.config):
        if path and os.path.exists(arguments.target) and os.path.samefile(path, arguments.target):
            raise ValueError(f"the target is the {name} itself; name another file")
    if not is_snapshot:
        _to_snapshot(arguments)
    elif arguments.config is None:
        _to_other_storage(arguments)
    else:
        _to_dump(arguments)
