"""Stands between a model's callers and its `forward` and `generate`, and routes each call."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import re
import weakref
from typing import Any

import torch
from transformers import DynamicCache, PreTrainedModel

from .._numbers import flag
from ..cache import CacheStats, PagedKVCache
from ..prefixes import TierStats
from ..stores._locations import Stores, open_tiers
from ._batch import Batch, end_rows_in
from ._call import CACHE_NAMES
from ._continuous_batching import batching_methods
from ._engine import Engine
from ._generation import Generation, generating, most_new_tokens, take_chunk_size, take_images
from ._interrupts import run_then
from ._linear_layers import leave_shared_layers
from ._methods import ReplacedMethod
from ._monitor import Monitor
from ._refusal import NO_GRADIENTS, RefusalError, refuse
from ._rows import checked_salt
from ._serving import ServedCall, publish
from ._switch import switched, this_thread

_LOG = logging.getLogger("kvffi")
_FILLED = "the cache holds tokens that were computed without it"
_ATTACHED: weakref.WeakSet[Any] = weakref.WeakSet()
_COMPILED: set[str] = set()  # the classes of which the log has said so


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttachmentStats(CacheStats):
    """`prefix_hits` and `reused_tokens` are those of the model's calls, the stores' included."""

    tiers: tuple[TierStats, ...]
    running: int
    """How many calls of `generate`, or of the model itself, are under way."""
    waiting: int
    """How many more are waiting for room in the pool."""
    mean_batch: float
    """How many sequences a pass of the model has had on average."""


class Attachment:
    """What `attach` returns. Calls of the model from several threads share its passes."""

    def __init__(
        self,
        model: Any,
        options: dict[str, Any],
        store: Stores | None,
        salt: str,
        frozen: bool,
        spill: bool,
        latents: bool | None,
    ) -> None:
        model = model.get_base_model() if hasattr(model, "get_base_model") else model  # PEFT's
        if not isinstance(model, PreTrainedModel):
            raise TypeError(f"model must be a model of transformers, but is {type(model).__name__}")
        if model in _ATTACHED:
            raise RuntimeError("this model is attached already; detach it first")
        frozen, spill = flag("frozen", frozen), flag("spill", spill)
        if latents not in (None, True, False):
            raise TypeError(f"latents must be None, True or False, but is {latents!r}")
        if spill and store is None:
            raise ValueError("spill needs a store")
        self._model, self._salt = model, checked_salt(salt)
        self._forward, self._generate = model.forward, getattr(model, "generate", None)
        self._name = type(model).__name__
        self._logged: dict[str, set[str]] = {"plain": set(), "unshared": set()}
        leave_shared_layers(model, list(_ATTACHED))
        tiers = None if store is None else open_tiers(store)
        self._monitor = Monitor(model, self._forward, options, tiers, frozen, spill, latents)
        self._monitor.refresh()
        self._engine = Engine(self._monitor)
        self._methods = [ReplacedMethod(model, "forward", self._call)]
        if self._generate is not None:
            self._methods.append(ReplacedMethod(model, "generate", self._call_generate))
            self._methods += batching_methods(model, lambda: self.cache)
        try:
            _ATTACHED.add(model)
            for method in self._methods:
                method.install()
        except BaseException:
            self.detach()
            raise

    @property
    def cache(self) -> PagedKVCache:
        """It is replaced when the model's layers, type, device or sinks change."""
        return self._monitor.last.cache

    def stats(self) -> AttachmentStats:
        """How the pool and the stores are used, and by how many callers."""
        engine, prefixes = self._engine, self._monitor.last.prefixes
        running, waiting = engine.admission.counts()
        hits = {"prefix_hits": engine.hits, "reused_tokens": engine.reused_tokens}
        return AttachmentStats(
            **vars(self.cache.stats()) | hits,
            tiers=prefixes.stats().tiers if prefixes else (),
            running=running,
            waiting=waiting,
            mean_batch=engine.sequences_in_passes / max(engine.passes, 1),
        )

    def __enter__(self) -> Attachment:
        return self

    def __exit__(self, *exception: object) -> None:
        self.detach()

    def detach(self) -> None:
        """Leaves the model as it was found. The caches that its calls returned stop working."""

        def restore() -> None:
            for method in self._methods:
                method.restore()
            if self._methods:
                _ATTACHED.discard(self._model)
            self._methods = []

        run_then(restore, restore)
        self._engine.scheduler.alone(lambda: end_rows_in(self.cache))
        if self._monitor.spills and (prefixes := self._monitor.last.prefixes):
            run_then(prefixes.flush, prefixes.close)

    def refresh(self) -> None:
        """Checks the model at once, even a frozen one. Raises ValueError as `attach` would."""
        self._engine.scheduler.alone(self._monitor.refresh)

    # Choosing between kvffi and the plain model

    def _call(self, *args: Any, **arguments: Any) -> Any:
        salt = arguments.pop("cache_salt", None)
        if torch.compiler.is_compiling() and not any(
            isinstance(own, Batch) for own in (*args, *arguments.values())
        ):
            _log_compiling(self._name)
            return self._forward(*args, **arguments)
        return self._route(args, arguments, None if salt is None else checked_salt(salt))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _route(self, args: tuple[Any, ...], keywords: dict[str, Any], salt: str | None) -> Any:
        around = self._own_generation()
        if around and around.images and (with_images := around.images.restore(keywords)):
            keywords, around.images = with_images, None
        named = self._monitor.last.runner.signature.bind_partial(*args).arguments if args else {}
        if twice := named.keys() & keywords.keys():
            raise TypeError(f"forward() got multiple values for argument {twice.pop()!r}")
        arguments = {**named, **keywords}
        caches = [arguments.pop(name, None) for name in CACHE_NAMES]
        given = caches[0] if caches[0] is not None else caches[1]
        if isinstance(given, Batch) and given.get_seq_length() == 0:
            given.give_back()
        is_new = not isinstance(given, Batch)
        try:
            self._check_call(given, arguments)
            return self._serve(given, arguments, salt)
        except RefusalError as refusal:
            if not is_new:
                raise
            if refusal.reason != _FILLED or not self._logged["plain"]:  # or else it is no news
                self._log_once("plain", refusal.reason)
        return switched((), None, lambda: self._forward(*args, **keywords))

    def _check_call(self, given: Any, arguments: dict[str, Any]) -> None:
        """Refuses what needs no look at the whole model, so that training pays for none."""
        if self._model.training:
            refuse("the model is in training mode; call model.eval()")
        if this_thread.switch.config_ids:
            refuse("the call comes from inside another call of an attached model")
        if torch.jit.is_tracing() or torch._C._are_functorch_transforms_active():
            refuse("the call is being traced or transformed")
        if isinstance(given, Batch):
            return
        if given is not None and type(given) is not DynamicCache:
            refuse(f"it takes the place of a DynamicCache, but not of a {type(given).__name__}")
        if given is not None and given.get_seq_length() > 0:
            refuse(_FILLED)
        if torch.is_grad_enabled() and any(own.requires_grad for own in self._model.parameters()):
            refuse(NO_GRADIENTS)
        uses_cache = arguments.get("use_cache")
        if uses_cache is None and given is None:
            uses_cache = getattr(self._monitor.last.runner.config, "use_cache", True)
        if uses_cache is not None and not uses_cache:
            refuse("use_cache is False")

    def _log_once(self, outcome: str, reason: str) -> None:
        kind = re.sub(r"(?<![\w.])\d+", "", reason)  # without sizes, which may grow at each step
        if kind not in self._logged[outcome]:
            self._logged[outcome].add(kind)
            does = "runs a call without kvffi" if outcome == "plain" else "reuses no prefix"
            _LOG.warning("%s %s: %s", self._name, does, reason)

    # On kvffi

    def _serve(self, given: Any, arguments: dict[str, Any], salt: str | None) -> Any:
        as_dict = arguments.get("return_dict")
        as_dict = self._model.config.return_dict if as_dict is None else as_dict
        around = self._own_generation()
        if around and given is None:
            around.notice_restart(arguments, self._monitor.last.runner.positions.long_after)
        is_own = around and (around.batch is None or around.batch is given)
        call = ServedCall(
            self._engine,
            DynamicCache() if given is None else given,
            arguments,
            self._inherited_salt(given) if salt is None else salt,
            around if is_own else None,
            functools.partial(self._log_once, "unshared"),
        )
        output = self._engine.admission.as_request(call.run)
        return output if as_dict else output.to_tuple()

    def _own_generation(self) -> Generation | None:
        """The `generate` that this thread is in, if it is this model's."""
        around = generating.generation
        return around if around and around.attachment is self else None

    def _inherited_salt(self, given: Any) -> str:
        """That of the `generate` around the call, of the cache it continues, or the default."""
        around = generating.generation
        if around is not None and (around.attachment is self or around.salt):
            return around.salt
        is_filled = isinstance(given, Batch) and given.get_seq_length() > 0
        return str(given.rows.key[0]) if is_filled else self._salt

    @torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
    def _call_generate(self, *args: Any, **arguments: Any) -> Any:
        salt = arguments.pop("cache_salt", None)
        given = next((own for own in map(arguments.get, CACHE_NAMES) if own is not None), None)
        salt = self._inherited_salt(given) if salt is None else checked_salt(salt)
        finding = self._monitor.last
        images = take_images(self._model, finding, args, arguments)
        generation = Generation(
            self,
            generating.generation,
            salt,
            most_new_tokens(self._model, arguments),
            take_chunk_size(self._model, finding, args, arguments, images),
            images,
        )

        def generate() -> Any:
            assert self._generate is not None
            generating.generation = generation
            try:
                result = self._generate(*args, **arguments)
            except Exception:  # as when a server cancels an answer, whose prompt is worth keeping
                with contextlib.suppress(Exception):
                    self._publish(generation)
                raise
            if generation.images:
                raise RuntimeError("the model was detached or replaced before it had its images")
            self._publish(generation)
            generation.batch = None
            return result

        def leave() -> None:
            generating.generation = generation.outer
            if isinstance(generation.batch, Batch) and generation.batch is not given:
                generation.batch.rows.end()  # the traceback of a failure would keep its pages
            self._engine.scheduler.stop_awaiting_this_thread()

        return self._engine.admission.as_request(lambda request: run_then(generate, leave))

    def _publish(self, generation: Generation) -> None:
        if isinstance(generation.batch, Batch):
            self._engine.scheduler.stop_awaiting_this_thread()
            rows = generation.batch.rows
            rows.may_publish &= rows.unchecked_by in (None, generation)
            has_stores = self._monitor.last.prefixes is not None and not self._monitor.spills
            publish(self._engine, rows, has_stores or rows.unchecked_by is generation, has_stores)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _log_compiling(name: str) -> None:
    """The compiler runs this as it traces, since it could not trace a call of the logger."""
    if name not in _COMPILED:
        _COMPILED.add(name)
        _LOG.warning("%s runs a call without kvffi: it is being compiled", name)
