"""The paged KV cache."""

from __future__ import annotations

import dataclasses
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NoReturn, TypeAlias

import tvm_ffi

from . import _ffi, _native, _steps, _streams
from ._arrays import (
    Array,
    DeviceLike,
    DtypeLike,
    as_device,
    as_tensor,
    check_several,
    dtype_name,
    readable,
    result,
    writable,
)
from ._numbers import (
    Integers,
    integer,
    integers,
    maybe_integer,
    maybe_integers,
    maybe_real,
    maybe_spans,
)
from .settings import (
    Layer,
    Retrieval,
    Rope,
    State,
    StorageType,
    layer_options,
    rope_options,
    state_options,
    storage_options,
)

PathLike: TypeAlias = str | bytes | os.PathLike[str]

STEP_TICKETS = itertools.count(1)


class _UsualPageSize(int):
    """Stands for a page size that was left out, which then follows `kv_dtype`."""


_LEFT_OUT = _UsualPageSize(16)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CacheStats:
    """A page is free, cached (kept for prefix reuse until it is needed) or used.

    Pages are counted in the pool of the first layer that frees none, or else of the first layer.
    """

    page_size: int
    bytes_per_token: int
    total_pages: int
    free_pages: int
    cached_pages: int
    used_pages: int
    sequences: int
    prefix_hits: int
    reused_tokens: int
    evictions: int
    window_bytes_per_token: int = 0
    """The part of `bytes_per_token` that layers with a window or a chunk give back."""
    window_used_bytes: int = 0
    window_cached_bytes: int = 0
    state_bytes_per_sequence: int = 0
    """One set of all the recurrent states. The next two are multiples of it."""
    state_used_bytes: int = 0
    state_cached_bytes: int = 0
    """In checkpoints, of which the cache keeps `max_checkpoints` at most."""
    max_checkpoints: int = 0
    unquantized_bytes: int = dataclasses.field(default=0, compare=False)
    """What a quantized cache keeps in `dtype`, beside its pages. `==` leaves it out."""
    unquantized_bytes_per_sequence: int = 0
    """The most of that for a sequence that only grows."""


@tvm_ffi.register_object("kvffi.PagedKVCache")
class PagedKVCache(tvm_ffi.Object):
    """Keys and values of many sequences in one pool of pages, and attention over them.

    Arrays are anything with DLPack, used without a copy; results are `tvm_ffi.Tensor`. A call that
    raises changes nothing, except that a step stands if its hand-off fails. Calls may come from
    several threads.

    Args:
        max_tokens: The size of the pool, which all sequences share. A CPU takes its memory as it
            fills, and a GPU at once.
        page_size: In tokens. If it is left out, it is 16, or 64 for "r4", "r3" and "r2".
        dtype: Of q, k, v and the output: float16, bfloat16 or float32.
        kv_dtype: How they are stored: `dtype`, another float type, "q8", "q4", "r4", "r3", "r2"
            or a (K, V) pair.
        model_id: Names the weights. Snapshots and stores check it.
        rope: The rotary embedding that `attention` applies, if any.
        layer_windows: For each layer, how many of the latest tokens a query sees, or None for all.
            Unlike a `Layer`'s window, this frees nothing, so any pop or fork works.
        latent_dim: For MLA: a token's value is the first `latent_dim` channels of its key.
        retrieval: Makes decoding read only the pages that matter.
        device: Where the pool and all arrays are: "cpu", "cuda", "cuda:1" or a library's device.
        layers: For each layer, a `Layer` with what is particular to it.
        window_tokens: The size of the pool of the layers that have one window or chunk, if less
            than `max_tokens`.
        states: The recurrent states of a hybrid model. `num_layers` counts its attention layers.
        max_checkpoints: How many sets of them stay cached, for hits, pops and forks. By default
            they take as many bytes as the pages do.
    """

    def __init__(
        self,
        *,
        num_layers: int,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        max_tokens: int,
        page_size: int = _LEFT_OUT,
        dtype: DtypeLike = "float16",
        kv_dtype: StorageType = None,
        model_id: str = "",
        rope: Rope | None = None,
        layer_windows: Sequence[int | None] | None = None,
        latent_dim: int | None = None,
        retrieval: Retrieval | None = None,
        device: DeviceLike = "cpu",
        layers: Sequence[Layer] | None = None,
        window_tokens: int | None = None,
        states: Sequence[State] | None = None,
        max_checkpoints: int | None = None,
    ) -> None:
        if not isinstance(layer_windows, Iterable | None):
            raise TypeError(
                f"layer_windows must have a size for each layer, but is {layer_windows}"
            )
        windows = None if layer_windows is None else [size or 0 for size in layer_windows]
        options = {
            "num_layers": integer("num_layers", num_layers),
            "num_qo_heads": integer("num_qo_heads", num_qo_heads),
            "num_kv_heads": integer("num_kv_heads", num_kv_heads),
            "head_dim": integer("head_dim", head_dim),
            "max_tokens": integer("max_tokens", max_tokens),
            "page_size": None if page_size is _LEFT_OUT else integer("page_size", page_size),
            "dtype": dtype_name(dtype),
            "model_id": model_id,
            "rope": rope_options(rope),
            "layer_windows": maybe_integers("layer_windows", windows),
            "latent_dim": maybe_integer("latent_dim", latent_dim),
            "device": as_device(device),
            "layers": layer_options(layers),
            "window_tokens": maybe_integer("window_tokens", window_tokens),
            "states": state_options(states),
            "max_checkpoints": maybe_integer("max_checkpoints", max_checkpoints),
            **storage_options(kv_dtype, retrieval),
        }
        _ffi.construct(self, "kvffi.cache.create", options)

    def __repr__(self) -> str:
        return f"<kvffi.PagedKVCache {' '.join(f'{k}={v}' for k, v in self.config.items())}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a PagedKVCache cannot be pickled or copied; use save or fork_sequence")

    @property
    def config(self) -> dict[str, Any]:
        """The sizes and types, for a cache that a model has created. Sizes are layer 0's."""
        config = _ffi.get("kvffi.cache.config")(self)
        return {str(k): str(v) if isinstance(v, str) else v for k, v in config.items()}

    @property
    def device(self) -> tvm_ffi.Device:
        """Where the pool is."""
        device: tvm_ffi.Device = _ffi.get("kvffi.cache.device")(self)
        return device

    @property
    def model_id(self) -> str:
        """Names the weights. After a change, no token computed before it is reused."""
        return str(_ffi.get("kvffi.cache.model_id")(self))

    @model_id.setter
    def model_id(self, model_id: str) -> None:
        _ffi.get("kvffi.cache.set_model_id")(self, model_id)

    def stats(self) -> CacheStats:
        """How the pages are used, and what prefix reuse has done so far."""
        return CacheStats(**{str(k): v for k, v in _ffi.get("kvffi.cache.stats")(self).items()})

    # Sequences

    def __contains__(self, seq_id: int) -> bool:
        return bool(_ffi.get("kvffi.cache.contains")(self, _id(seq_id)))

    def add_sequence(self, seq_id: int, *, tokens: Integers | None = None, salt: str = "") -> int:
        """Starts a sequence, and returns its length.

        Given the prompt's `tokens`, it starts on their longest cached prefix under `salt`. At least
        the last token is left to compute, since sampling needs its logits.
        """
        prompt = maybe_integers("tokens", tokens)
        return int(_ffi.get("kvffi.cache.add_sequence")(self, _id(seq_id), prompt, salt))

    def remove_sequence(self, seq_id: int) -> None:
        """Ends a sequence. Its published pages stay cached."""
        _ffi.get("kvffi.cache.remove_sequence")(self, _id(seq_id))

    def fork_sequence(self, parent: int, child: int, *, position: int | None = None) -> None:
        """Starts `child` with the parent's first `position` tokens (all by default), sharing pages.

        The child inherits a sliding window, unless `position` is given and within the sinks.
        """
        ids = integer("parent", parent), integer("child", child)
        _on_stream("kvffi.cache.fork_sequence", self, *ids, maybe_integer("position", position))

    def pop(self, seq_id: int, count: int) -> None:
        """Drops the last `count` tokens. With states, that must lead to a checkpoint."""
        _on_stream("kvffi.cache.pop", self, _id(seq_id), integer("count", count))

    def length(self, seq_id: int) -> int:
        """How many tokens the sequence holds."""
        return int(_ffi.get("kvffi.cache.length")(self, _id(seq_id)))

    def enable_window(self, seq_id: int, size: int, *, sinks: int = 0) -> None:
        """As each step ends, keeps `size` tokens: the first `sinks` and the latest."""
        window = integer("size", size), integer("sinks", sinks)
        _ffi.get("kvffi.cache.enable_window")(self, _id(seq_id), *window)

    def publish(self, seq_id: int, tokens: Integers, *, salt: str = "") -> None:
        """Offers the full pages that `tokens` and the sequence both cover to later prompts.

        Tokens that the model might compute otherwise are left out, with all that follow them. So is
        a bidirectional span of one repeated id below 2^20, which names no particular image.
        """
        _ffi.get("kvffi.cache.publish")(self, _id(seq_id), integers("tokens", tokens), salt)

    def clear(self) -> None:
        """Removes every sequence and cached prefix. Pages that a request's key holds stay."""
        _ffi.get("kvffi.cache.clear")(self)

    def read(
        self, seq_id: int, *, start: int = 0, end: int | None = None, layer: int | None = None
    ) -> tuple[Any, Any]:
        """Keys and values as stored, each a tensor of `[layer, token, kv_head, dim]` in `dtype`.

        With a `layer`, they are its `[token, kv_head, dim]`. If the layers differ in shape, they
        are lists of those.
        """
        span = integer("start", start), maybe_integer("end", end), maybe_integer("layer", layer)
        both = _on_stream("kvffi.cache.read_layer", self, _id(seq_id), *span)
        k, v = (list(x) if isinstance(x, tvm_ffi.Array) else x for x in both)
        return k, v

    def write(
        self, seq_id: int, k: Array | Sequence[Array], v: Array | Sequence[Array] | None = None
    ) -> None:
        """Appends what `read` returns, with no attention and no RoPE. MLA needs no `v`."""
        values = None if v is None else _contents("v", v)
        _on_stream("kvffi.cache.write", self, _id(seq_id), _contents("k", k), values)

    def importance(self, seq_id: int) -> tvm_ffi.Tensor | None:
        """The float32 `[layer, token, query_head]` importance, if the sequence has any."""
        values: tvm_ffi.Tensor | None = _ffi.get("kvffi.cache.importance")(self, _id(seq_id))
        return values

    def set_importance(self, seq_id: int, importance: Array | None) -> None:
        """Replaces or removes the importance. It follows its tokens, into snapshots too."""
        values = None if importance is None else readable("importance", importance)
        _ffi.get("kvffi.cache.set_importance")(self, _id(seq_id), values)

    # Snapshots

    def save(
        self,
        seq_id: int,
        path: PathLike,
        *,
        tokens: Integers | None = None,
        salt: str = "",
        durable: bool = True,
    ) -> None:
        """Writes the sequence to a file, which replaces `path` whole or not at all.

        With its `tokens` and a `model_id`, loading publishes it under `salt`. `durable=False` skips
        the wait for the disk, so a power cut may lose or damage the file; damage is always noticed
        on loading.
        """
        options = maybe_integers("tokens", tokens), salt, bool(durable)
        _ffi.get("kvffi.cache.save")(self, _id(seq_id), os.fsencode(path), *options)

    def load(self, seq_id: int, path: PathLike) -> None:
        """Creates a sequence from a file. A damaged or foreign one raises `SnapshotError`."""
        _ffi.get("kvffi.cache.load")(self, _id(seq_id), os.fsencode(path))

    # Steps

    @_steps.step
    def forward(
        self,
        seq_ids: Integers,
        lengths: Integers,
        *,
        tree: Integers | None = None,
        bidirectional: Iterable[Integers] | None = None,
    ) -> Iterator[None]:
        """A step that adds `lengths[i]` tokens to each sequence. An exception inside undoes it.

        `tree` gives each new token's parent, counted within its sequence's tree, or -1 for a root.
        A tree may grow over several steps, and ends with `commit`.

        `bidirectional` has `(start, end)` spans of the step's tokens, counted through the batch,
        that see one another, as an image's do. A layer's window or chunk still applies, and a
        `causal` layer ignores them.
        """
        batch = integers("seq_ids", seq_ids), integers("lengths", lengths)
        parents, spans = maybe_integers("tree", tree), maybe_spans("bidirectional", bidirectional)
        ticket = next(STEP_TICKETS)
        try:
            _streams.call(_native.begin_step, self, self, *batch, parents, ticket, spans)
            yield
            _streams.call(_native.end_step, self, self, ticket)
        except BaseException:
            _streams.call(_native.abort_step, self, self, ticket)
            raise

    def attention(
        self,
        layer: int,
        q: Array,
        k: Array,
        v: Array | None = None,
        *,
        scale: float | None = None,
        out: Array | None = None,
    ) -> tvm_ffi.Tensor:
        """Applies RoPE, appends `k` and `v` to the layer, and attends causally.

        Arrays are `[token, head, dim]` over the step's tokens, in the order of the batch. MLA takes
        no `v`. The default scale is `dim ** -0.5`.
        """
        # Without the helpers that other methods use, since each would add 1% to a short decode.
        return result(
            _streams.call(
                _ffi.get("kvffi.cache.attention"),
                self,
                self,
                integer("layer", layer),
                readable("q", q),
                readable("k", k),
                None if v is None else readable("v", v),
                None if scale is None else _scale(scale),
                None if out is None else writable("out", out),
            )
        )

    def commit(self, seq_ids: Integers, leaves: Integers) -> None:
        """Keeps the path to `leaves[i]` of each sequence's tree, or none of it for -1."""
        batch = integers("seq_ids", seq_ids), integers("leaves", leaves)
        _on_stream("kvffi.cache.commit", self, *batch)

    def query_positions(self) -> tvm_ffi.Tensor:
        """The int32 position of each of the step's tokens, for a model that does its own RoPE."""
        return result(_on_stream("kvffi.cache.query_positions", self))

    # Recurrent states

    @property
    def states(self) -> tuple[State, ...]:
        """What each sequence keeps beside its pages."""
        described = _ffi.get("kvffi.cache.states")(self)
        return tuple(State(tuple(state["shape"]), str(state["dtype"])) for state in described)

    def get_state(self, index: int, *, out: Array | None = None) -> tvm_ffi.Tensor:
        """Within a step: a copy of one state as `[sequence, *shape]`, in the order of the batch."""
        return result(_on_stream("kvffi.cache.get_state", self, integer("index", index), _out(out)))

    def set_state(self, index: int, value: Array) -> None:
        """Within a step: gives one state its value after the step's tokens, as `get_state` has it.

        A state that a step does not write stays as it is, and the step's tokens are never reused.
        """
        _on_stream("kvffi.cache.set_state", self, integer("index", index), readable("value", value))

    def gated_delta_rule(
        self,
        index: int,
        q: Array,
        k: Array,
        v: Array,
        decay: Array,
        beta: Array,
        *,
        scale: float | None = None,
        normalize: bool = False,
        out: Array | None = None,
    ) -> tvm_ffi.Tensor:
        """Runs the step's tokens through a state `S` of `[head, k_dim, v_dim]`, on the CPU.

        For each token, `S *= exp(decay)`, then `S += outer(k, beta * (v - k @ S))`, and the output
        is `scale * q @ S`. `decay` and `beta` are `[token, head]`, and the others `[token, head,
        dim]`. `q` and `k` may have fewer heads, each of which serves several in a row.

        The default scale is `k_dim ** -0.5`. `normalize` first gives `q` and `k` a length of 1.
        """
        arrays = map(readable, ("q", "k", "v", "decay", "beta"), (q, k, v, decay, beta))
        options = _scale(scale), bool(normalize), _out(out)
        run = _ffi.get("kvffi.cache.gated_delta_rule")
        return result(run(self, integer("index", index), *arrays, *options))

    def next_checkpoint(self, seq_id: int, *, prompt_length: int | None = None) -> int | None:
        """The next length within the prompt at which a step should end to leave a checkpoint.

        None if there is no such length, as without states. `prompt_length` is for a prompt that
        `add_sequence` was not given. Decoding leaves checkpoints by itself.
        """
        ask = _ffi.get("kvffi.cache.next_checkpoint")
        length: int | None = ask(self, _id(seq_id), maybe_integer("prompt_length", prompt_length))
        return length

    def last_checkpoint(self, seq_id: int, length: int) -> int:
        """The longest length, up to `length`, at which the sequence can be popped or forked."""
        ask = _ffi.get("kvffi.cache.last_checkpoint")
        return int(ask(self, _id(seq_id), integer("length", length)))

    def keep_checkpoint(self, seq_id: int) -> None:
        """Keeps the present states from eviction until the next call, so that a pop can return."""
        _ffi.get("kvffi.cache.keep_checkpoint")(self, _id(seq_id))

    def read_states(self, seq_id: int) -> list[tvm_ffi.Tensor]:
        """Between steps: copies of the sequence's states."""
        return list(_on_stream("kvffi.cache.read_states", self, _id(seq_id)))

    def write_states(self, seq_id: int, states: Sequence[Array]) -> None:
        """Between steps: replaces them."""
        _on_stream("kvffi.cache.write_states", self, _id(seq_id), _state_tensors(states))

    def _cut_with_states(self, seq_id: int, states: Sequence[Array], length: int) -> None:
        """Cuts the sequence at any length, for a caller who has worked out the states there."""
        arguments = _id(seq_id), _state_tensors(states), length
        _streams.call(_native.cut_with_states, self, self, *arguments)

    # What retrieval did for a sequence's last token

    def chosen_pages(self, seq_id: int, layer: int) -> tvm_ffi.Tensor:
        """The pages that it read, as int32 `[query_head, page]`, counted from its first."""
        pages: tvm_ffi.Tensor = _ffi.get("kvffi.cache.chosen_pages")(
            self, _id(seq_id), _layer(layer)
        )
        return pages

    def attention_share(self, seq_id: int) -> tvm_ffi.Tensor:
        """The `[layer, query_head]` share of dense attention's mass that those pages held."""
        shares: tvm_ffi.Tensor = _ffi.get("kvffi.cache.attention_share")(self, _id(seq_id))
        return shares

    # Attention in parts. These apply RoPE only if it is inline.

    def append(self, layer: int, k: Array, v: Array | None = None) -> None:
        """Stores the step's keys and values in the layer, as they are."""
        _on_stream("kvffi.cache.append", self, _layer(layer), readable("k", k), _values(v))

    def self_attention(
        self, layer: int, q: Array, k: Array, v: Array, *, scale: float | None = None
    ) -> tuple[tvm_ffi.Tensor, tvm_ffi.Tensor]:
        """Attention among the step's own tokens, storing nothing: the output and base-2 log-sum."""
        arrays = readable("q", q), readable("k", k), readable("v", v)
        out, lse = _on_stream(
            "kvffi.cache.self_attention", self, _layer(layer), *arrays, _scale(scale)
        )
        return result(out), result(lse)

    def cross_attention(
        self, layer: int, q: Array, *, scale: float | None = None, include_step: bool = False
    ) -> tuple[tvm_ffi.Tensor, tvm_ffi.Tensor]:
        """Attention over what the layer held before the step: the output and base-2 log-sum.

        With `include_step`, also over what it has appended since, as a layer that shares another's
        keys and values needs.
        """
        out, lse = _on_stream(
            "kvffi.cache.cross_attention",
            self,
            _layer(layer),
            readable("q", q),
            _scale(scale),
            bool(include_step),
        )
        return result(out), result(lse)


def caches() -> list[PagedKVCache]:
    """The live caches of this process, oldest first, those that a host's models made included."""
    return list(_ffi.get("kvffi.caches")())


def merge_attention(out: Array, lse: Array, other_out: Array, other_lse: Array) -> None:
    """Makes `out` and `lse`, in place, the attention over the keys of both results."""
    _streams.call(
        _ffi.get("kvffi.merge_attention"),
        out,
        writable("out", out),
        writable("lse", lse),
        readable("other_out", other_out),
        readable("other_lse", other_lse),
    )
    for merged in (out, lse):
        if isinstance(merged, _streams.Result):
            _streams.just_written(merged)


def check_cache(cache: object) -> None:
    if not isinstance(cache, PagedKVCache):
        raise TypeError(f"cache must be a kvffi.PagedKVCache, but is {type(cache).__name__}")


def _on_stream(name: str, cache: PagedKVCache, *arguments: object) -> Any:
    return _streams.call(_ffi.get(name), cache, cache, *arguments)


def _state_tensors(states: Sequence[Array]) -> list[tvm_ffi.Tensor]:
    check_several("states", states)
    return [as_tensor(readable("states", state)) for state in states]


def _id(seq_id: int) -> int:
    return integer("seq_id", seq_id)


def _layer(layer: int) -> int:
    return integer("layer", layer)


def _scale(scale: float | None) -> float | None:
    return maybe_real("scale", scale)


def _contents(name: str, contents: Array | Sequence[Array]) -> object:
    if not isinstance(contents, list | tuple):
        return readable(name, contents)
    return [as_tensor(readable(name, rows)) for rows in contents]


def _values(v: Array | None) -> Array | None:
    return None if v is None else readable("v", v)


def _out(out: Array | None) -> Array | None:
    return None if out is None else writable("out", out)
