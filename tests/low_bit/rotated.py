"""The rotated records of docs/formats.md in NumPy, written from that page."""

import json

import ml_dtypes
import numpy as np

from kvffi import _snapshot

MAGNITUDES = {4: [3, 9, 15, 22, 29, 37, 48, 63], 3: [7, 22, 39, 63], 2: [19, 63]}
VARIANCES = {4: 531, 3: 858, 2: 1741}
F32 = np.float32


def signs(dim):
    return np.array([-1 if c * c * 0x9E3779B1 >> 31 & 1 else 1 for c in range(dim)], F32)


def total(terms):
    """Along the first axis, strictly in order."""
    return np.cumsum(terms, axis=0, dtype=terms.dtype)[-1]


def transform(x):
    """T of each [channel, token] column, in the type of `x`."""
    dim, step = len(x), 1
    while step < (power := dim & -dim):
        a, b = x.reshape(-1, 2, step, x.shape[-1]).swapaxes(0, 1)
        x, step = np.stack([a + b, a - b], 1), 2 * step
    x = x.reshape(dim // power, power, -1)
    return (x * len(x) - 2 * total(x) if len(x) > 1 else x).reshape(dim, -1)


def places(dim, side):
    """The bundle, line, word and bit of each [token, channel] code."""
    t, c = np.indices((64, dim))
    if side == "k":
        return c // 8, t // 16, t % 16, c % 4 * 8 + c % 8 // 4 * 4
    return c // 16 * 2 + t % 16 // 8, t % 8 // 2, c % 16, t // 16 * 8 + t % 2 * 4


def nibbles(data, count):
    data = data.reshape(-1, 1, 16)
    return np.hstack([data & 15, data >> 4]).ravel()[:count].astype(np.uint32)


def parse(record, bits, dim, side):
    """Codes, centres, the scales' 12 bits, and shifts."""
    ends = np.cumsum([8 * bits * dim, 2 * dim, 64, 32, -(-dim // 32) * 16])
    words, centres, exponents, mantissas, shifts, padding = np.split(record, ends)
    assert len(record) % 64 == 0 and len(padding) < 64 and not padding.any()
    bundle, line, word, bit = places(dim, side)
    words = words.view("<u4").reshape(-1, bits, 16).astype(np.int64)

    def nibble(line):
        return words[bundle, line, word] >> bit & 15

    codes = nibble(line % bits)
    if bits == 3:
        own = codes & (1 << line) - 1 | codes >> line + 1 << line
        codes = np.where(line < 3, own, sum(nibble(i) & 1 << i for i in range(3)))
    elif bits == 2:
        codes = codes >> line // 2 * 2 & 3
    scales = exponents.astype(np.uint32) << 4 | nibbles(mantissas, 64)
    return codes, centres.view(ml_dtypes.bfloat16).astype(F32), scales, nibbles(shifts, dim)


def decode(record, bits, dim, side):
    """As [token, channel] in float64."""
    codes, centres, scales, shifts = parse(record, bits, dim, side)
    levels = np.outer([1.0, -1.0], MAGNITUDES[bits]).ravel()[codes]
    scaled = transform(levels.T).T * (scales << 19).view(F32)[:, None]
    return centres + signs(dim) * 2.0**shifts * scaled


def grade(x):
    return (np.abs(x).view(np.uint32) >> 19).astype(int)


def median(grades):
    return np.sort(grades)[(len(grades) - 1) // 2] if len(grades) else 4095


@np.errstate(all="ignore")
def encode(tokens, bits):
    """What `parse` gives for the record of these [64, channel] tokens."""
    x, dim = tokens.astype(F32).T, tokens.shape[1]
    sizes = grade(x).max(0)
    sound = sizes < (127 + 110) * 16
    pivot = np.argmax(sound & (sizes == median(sizes[sound])))
    distances = grade(total((x - x[:, [pivot]]) ** 2))
    ordinary = sound & (distances <= median(distances[sound & (distances >= 27 * 16)]) + 64)

    def sums(terms):
        return total(total(np.where(ordinary, terms, 0).T.reshape(4, 16, dim)))

    centres = (sums(x) / F32(max(1, ordinary.sum()))).astype(ml_dtypes.bfloat16).astype(F32)
    spreads = grade(sums(np.abs(x - centres[:, None])))
    usual = max(median(spreads), spreads.max() - 256)
    largest = grade(np.where(sound, x - centres[:, None], 0)).max(1)
    octaves = np.maximum(0, spreads - usual - 8) // 16 - np.maximum(0, usual - largest - 88) // 16
    shifts = np.maximum(0, octaves - max(min(0, octaves.min()), octaves.max() - 15, -10))
    y = transform((x - centres[:, None]) * (signs(dim) / 2**shifts).astype(F32)[:, None])
    peaks = np.abs(y).max(0)
    coded, unit = sound & (peaks >= 2.0**-100), (peaks.view(np.uint32) & 0x7F800000).view(F32)
    u, table = np.abs(y) / unit, np.array(MAGNITUDES[bits], F32)
    squares = total(u * u)
    bounds = squares / F32(dim * VARIANCES[bits]) * ((table[1:] + table[:-1]) ** 2 / 4)[:, None]
    numbers = (u * u > bounds[:, None]).sum(0)
    products, twice = total(u * table[numbers]), dim * dim // (dim & -dim)
    scales = (products / total(table[numbers] ** 2) + squares / products) / F32(2 * twice) * unit
    scales = np.where(coded, scales.view(np.uint32) + (1 << 18) >> 19, np.where(sound, 0, 0xFF8))
    return np.where(coded, numbers + len(table) * (y < 0), 0).T, centres, scales, shifts


def records_of(cache, seq, side):
    """The first layer's [record, KV head, byte], from a snapshot."""
    data = bytes(_snapshot.encode(cache, seq))
    start = 8 + int.from_bytes(data[:8], "little")
    tensor = json.loads(data[8:start])[f"{side}_groups.0"]
    begin, end = tensor["data_offsets"]
    return np.frombuffer(data[start + begin : start + end], np.uint8).reshape(tensor["shape"])[0]
