"""Configs for the tests, and a slow reader of dumps that shares nothing with the real one."""

import struct

import numpy as np

from reference import make_cache

CONFIG = {
    "layer_num": 2,
    "kv_head_num": 2,
    "q_head_num": 4,
    "head_dim": 32,
    "block_len": 32,
    "anchor_num": 2,
    "anchor_type": "DYNAMIC",
    "kv_type": "F16",
    "max_block_num": 6,
}


def cache_for(config, **options):
    return make_cache(
        num_layers=config["layer_num"],
        num_qo_heads=config["q_head_num"],
        num_kv_heads=config["kv_head_num"],
        head_dim=config["head_dim"],
        **options,
    )


def split_anchors(data, config):
    """`[layer, block, slot, query head, channel]`, and the bytes that follow."""
    names = ("layer_num", "max_block_num", "anchor_num", "q_head_num", "head_dim")
    shape = [config[name] for name in names]
    anchors = np.frombuffer(data, "<f2", np.prod(shape), offset=4).reshape(shape)
    return anchors, data[4 + anchors.nbytes :]


def parse(data, config):
    """Keys and values as one array, and importance, walking the file from front to back."""
    layers, heads, dim = config["layer_num"], config["kv_head_num"], config["head_dim"]
    size, queries = config["block_len"], config["q_head_num"]
    (tokens,) = struct.unpack_from("<i", data)
    rest, blocks = memoryview(split_anchors(data, config)[1]), -(-tokens // size)

    def take(count, quantized):
        nonlocal rest
        values = []
        while quantized and len(values) < count:
            (scale,), codes, rest = struct.unpack_from("<e", rest), rest[2:18], rest[18:]
            values += [((code >> shift & 15) - 8) * scale for shift in (0, 4) for code in codes]
        if not quantized:
            values, rest = struct.unpack_from(f"<{count}e", rest), rest[2 * count :]
        return np.array(values)

    kv = np.zeros((2, layers, blocks * size, heads, dim))
    importance = np.zeros((layers, blocks * size, queries))
    quantized = config["kv_type"] == "Q4_0"
    for layer in range(layers):
        for head in range(heads):
            for at in range(0, blocks * size, size):
                k, v = take(size * dim, quantized), take(size * dim, quantized)
                kv[:, layer, at : at + size, head] = k.reshape(size, dim), v.reshape(dim, size).T
        importance[layer] = take(blocks * size * queries, False).reshape(-1, queries)
    assert not rest
    with np.errstate(over="ignore"):
        return kv[:, :, :tokens].astype(np.float16), importance[:, :tokens]
