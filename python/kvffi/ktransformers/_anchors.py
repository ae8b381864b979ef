"""The summaries of each block's keys, by KTransformers' rules and with its rounding."""

from __future__ import annotations

import numpy as np

from ._config import Config
from ._tiles import Values


def check_anchors(config: Config) -> None:
    if config.anchor_type is None:
        raise ValueError("the config lacks anchor_type, which says how to compute a dump's anchors")
    if config.anchor_type == "QUEST" and config.anchor_num != 2:
        raise ValueError(f"QUEST needs an anchor_num of 2, but the config has {config.anchor_num}")
    if config.anchor_num > config.block_len:
        raise ValueError("the config's anchor_num must not exceed its block_len")


def anchors(config: Config, keys: Values, importance: Values) -> Values:
    """`[block, slot, query head, channel]` for one layer.

    `keys` is `[block, KV head, token, channel]` as the file holds them, and `importance` is
    `[block, token, query head]`. The last block's padding takes part.
    """
    kind, count, quantized = config.anchor_type, config.anchor_num, config.kv_type != "F16"
    result = np.zeros((len(keys), count, config.q_head_num, config.head_dim), "<f2")
    kv_head_of = np.arange(config.q_head_num) // (config.q_head_num // config.kv_head_num)
    keys = keys.astype(np.float32, copy=False)
    if kind == "QUEST":  # by KV head, with the other places left at their starting values
        result[:, 1] = np.inf
        result[:, 0, : config.kv_head_num] = keys.max(axis=2, initial=0)
        result[:, 1, : config.kv_head_num] = keys.min(axis=2)
    elif kind == "DYNAMIC":
        rows = np.argsort(importance.swapaxes(1, 2), axis=2, kind="stable")[..., -count:]
        chosen = keys[np.arange(len(keys))[:, None, None], kv_head_of[:, None], rows]
        result[:, 0] = _rounded_sum(chosen, 4 if quantized else 1)
    elif quantized:
        pass  # KTransformers leaves the other kinds at zero
    elif kind == "FIXED":
        chosen = keys[:, :, :: config.block_len // count][:, :, :count]
        result[:, 0] = _rounded_sum(chosen, count)[:, kv_head_of]
    elif kind == "BLOCK_MEAN":
        result[:, 0] = _rounded_sum(keys, config.block_len)[:, kv_head_of]
    else:
        result[:, 0] = keys.max(axis=2, initial=0)[:, kv_head_of]
    return result


def _rounded_sum(keys: Values, divisor: int) -> Values:
    """Over the tokens, rounding to float16 after every addition."""
    total = np.zeros_like(keys[:, :, 0], np.float16)
    with np.errstate(over="ignore"):
        for row in np.moveaxis(keys / np.float32(divisor), 2, 0):
            total = (total + row).astype(np.float16)
    return total
