"""Moves the entries of a request cache between processes, through a store."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from typing import Any

import tvm_ffi

from .. import _native
from .._arrays import Array, check_several, device_or_cpu
from .._numbers import check_seconds, integer
from .._sequences import describe, released_on_error
from .._steps import step
from ..cache import PagedKVCache
from ..request_cache import Key, KvCacheManager, PrefixKey, RequestKey, key_numbers
from ..stores._locations import Stores, open_tiers
from ._disagg import Endpoint
from ._protocol import BYTES, Channel, Download, PollDeadline, Record, as_bytes
from ._receiving import receive, receive_sequence
from ._sending import SequenceSender
from ._tensors import check_extras, extras_of, receive_tensors, send_tensors

__all__ = ["Transfer"]


class Transfer:
    """Pushes a manager's entries to a store, and pulls those of other processes from it.

    Sending a key again replaces what the store has under it. Calls may come from several threads.

    Args:
        store: A `Store`, or a location for `open_store`. Of a list of tiers it uses the last,
            since both sides must reach the same one.
        manager: Where keys are looked up and bound. By default, the process's own.
        ttl: Seconds from the start of a send until the store drops it, collected or not.
    """

    def __init__(
        self, store: Stores, *, manager: KvCacheManager | None = None, ttl: float = 300.0
    ) -> None:
        check_seconds("ttl", ttl)
        self.store = open_tiers(store)[-1]
        self.manager = KvCacheManager.default() if manager is None else manager
        self._ttl = ttl

    def _channel(self, key: Key) -> Channel:
        kind = ("request", "prefix")[key_numbers(key)[0]]
        return Channel(self.store, f"hand-off/{kind}/{key.model}/{key.id}", str(key))

    def push(self, key: Key, *, start: int = 0, extras: Mapping[str, Array] | None = None) -> None:
        """Stores what the key holds. The key stays bound here, so a push can be repeated.

        Args:
            start: Leaves out this many tokens, or bytes of each tensor, which the receiver has.
            extras: Small arrays for `pull` to return, such as the prompt and its last logits.
        """
        content = _native.content_of(self.manager, *key_numbers(key))
        if isinstance(content, tvm_ffi.Array):
            return self.push_tensors(key, content, start=start, extras=extras)
        check_extras(extras)
        cache = _native.cache_of(content)
        own = _native.hold(cache, content, None)  # a sequence serves one transfer at a time
        with released_on_error(own):
            length = describe(cache, own).seen
            channel = self._channel(key)
            sender = SequenceSender(channel, cache, own, start=start, length=length, ttl=self._ttl)
            sender.finish(extras)

    def push_tensors(
        self,
        key: Key,
        tensors: Iterable[Array],
        *,
        start: int = 0,
        extras: Mapping[str, Array] | None = None,
    ) -> None:
        """As `push`, for contiguous arrays. Each is stored while a generator computes the next."""
        check_several("tensors", tensors)
        send_tensors(self._channel(key), tensors, start, extras, self._ttl)

    @step
    def send(
        self, key: Key, cache: PagedKVCache, seq_id: int, *, length: int, start: int = 0
    ) -> Iterator[dict[str, Array]]:
        """Stores a sequence's first `length` tokens as the block computes them, layer by layer.

        Yields an empty dict, for the block to put extras in. The end of the block waits for the
        store; an exception inside cancels the transfer.
        """
        channel = self._channel(key)
        seq_id = integer("seq_id", seq_id)
        sender = SequenceSender(channel, cache, seq_id, start=start, length=length, ttl=self._ttl)
        extras: dict[str, Array] = {}
        try:
            sender.follow_steps()
            yield extras
        except BaseException:
            sender.cancel()
            raise
        sender.finish(extras)

    def cancel(self, key: Key) -> bool:
        """Removes a key from the store, and tells whether that was before anyone had taken it.

        Any process may. A sender or receiver that is still at work raises `HandOffError`.
        """
        return self._channel(key).cancel()

    def pull(
        self,
        key: Key,
        *,
        cache: PagedKVCache | None = None,
        prefix: Key | int | None = None,
        device: tvm_ffi.Device | str | None = None,
        timeout: float = 60.0,
        replace: bool = False,
    ) -> dict[str, tvm_ffi.Tensor]:
        """Waits for a key, binds it in the manager, and returns the sender's extras.

        A request goes to exactly one receiver, and a prefix stays in the store. A pull that raises
        leaves nothing here, and can be tried again.

        Args:
            cache: Where a sequence's pages go.
            prefix: The key, or the sequence of `cache`, that has what the sender left out. Its
                token ids are compared with the sender's, as far as both caches know them.
            device: Where bytes go. By default, the CPU.
            timeout: Seconds after which waiting for the sender raises `TimeoutError`.
        """
        if not replace and key in self.manager:
            raise ValueError(f"{key} is already bound; release it, or pass replace=True")
        target = device_or_cpu(device)

        def use(download: Download) -> dict[str, tvm_ffi.Tensor]:
            content = self._receive(download, cache, prefix, target)
            is_request = isinstance(key, RequestKey)  # a prefix stays in the store
            with released_on_error(content), download.consuming() if is_request else nullcontext():
                _native.bind_content(self.manager, *key_numbers(key), content, bool(replace))
            if is_request:
                download.tidy()
            return extras_of(download)

        return receive(self._channel(key), timeout, use)

    def _receive(
        self,
        download: Download,
        cache: PagedKVCache | None,
        prefix: Key | int | None,
        device: tvm_ffi.Device,
    ) -> list[tvm_ffi.Tensor] | tvm_ffi.Object:
        known: Any = prefix
        if isinstance(prefix, RequestKey | PrefixKey):
            known = _native.content_of(self.manager, *key_numbers(prefix))
        elif prefix is not None:
            known = integer("prefix", prefix)
        wants_bytes = download.head.text("content") == BYTES
        holds = f"{download.head.name} holds {'bytes' if wants_bytes else 'a sequence'}"
        if known is not None and isinstance(known, tvm_ffi.Array) != wants_bytes:
            raise TypeError(f"{holds}, and so must its prefix")
        if (cache is None) != wants_bytes:
            raise TypeError(f"{holds}; pull it {'without' if wants_bytes else 'with'} cache=")
        if cache is None:
            return receive_tensors(download, list(known or ()), device)
        return receive_sequence(download, cache, known)

    def _storage_of(self, key: Key, timeout: float) -> tuple[str, str]:
        """Waits for a sequence's sender to begin, and tells how it stores keys and values."""
        head = Download(self._channel(key), PollDeadline(timeout)).head
        identity = Record.unpack(bytes(as_bytes(head.tensor("identity"))), head.name)
        return identity.text("k_dtype"), identity.text("v_dtype")

    def attach(
        self, cache: PagedKVCache, *, rank: int, worker: int = 0, timeout: float = 60.0
    ) -> None:
        """Makes TVM's `kv_cache_disagg_prepare_recv` and `mark_send` work on a cache.

        Args:
            rank: What senders pass as `recver_pe_offset` to reach this cache.
            worker: In a model that is split, which part this is. Each sends to its equal.
            timeout: How long `begin_forward` waits for a sequence's tokens.
        """
        PollDeadline(timeout)  # checks it
        if min(rank := integer("rank", rank), worker := integer("worker", worker)) < 0:
            raise ValueError(f"rank and worker must not be negative, but are {rank} and {worker}")
        endpoint = Endpoint(self.store, rank, worker, self._ttl, timeout)
        _native.attach_endpoint(cache, endpoint.prepare_recv, endpoint.mark_send)
