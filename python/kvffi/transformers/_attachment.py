"""Stands between a model's callers and its `forward` and `generate`."""

from __future__ import annotations

import functools
import hashlib
import inspect
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from transformers import DynamicCache, PreTrainedModel

from ..cache import PagedKVCache
from ..stores import PrefixStore
from ..stores._locations import Stores, open_tiers
from ._batch import Batch
from ._call import CACHE_NAMES
from ._masks import refuse
from ._probe import new_cache, probe
from ._weights import Weights

_LIMITS = ("max_new_tokens", "max_length")
_DEFAULT_LIMIT = 20  # that of transformers
_DRAFT_TOKENS = 32  # that a step may have beyond the longest answer
_LEAST_PROMPT = 16  # tokens, for a call outside `generate` to be published at once


class _Generation:
    """One run of `generate`, and the batches that its calls use."""

    def __init__(self, outer: _Generation | None, salt: str, new_tokens: int) -> None:
        self.outer, self.salt, self.new_tokens = outer, salt, new_tokens
        self.batches: list[Batch] = []
        self.key: list[Any] | None = None


class _Thread(threading.local):
    generation: _Generation | None = None


class _Method:
    """Replaces a model's method. A deep copy of the model gets the plain one back."""

    def __init__(self, model: Any, name: str, replacement: Callable[..., Any]) -> None:
        functools.update_wrapper(self, getattr(model, name), updated=())
        self._model, self._name, self._replacement = model, name, replacement
        self._earlier = vars(model).get(name)
        setattr(model, name, self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._replacement(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return types.MethodType(getattr(type(self._model), self._name), memo[id(self._model)])

    def restore(self) -> None:
        self._replacement = self.__wrapped__  # type: ignore[attr-defined]
        if vars(self._model).get(self._name) is not self:  # someone has wrapped it in turn
            return
        delattr(self._model, self._name)
        if self._earlier is not None:
            setattr(self._model, self._name, self._earlier)


_ATTACHED: weakref.WeakSet[Any] = weakref.WeakSet()


class Attachment:
    """What `attach` returns. Calls of the model from several threads take turns, step by step."""

    cache: PagedKVCache
    """It is replaced when the model's type, device or sinks change."""

    def __init__(
        self, model: Any, options: dict[str, Any], store: Stores | None, salt: str
    ) -> None:
        model = model.get_base_model() if hasattr(model, "get_base_model") else model  # PEFT's
        if not isinstance(model, PreTrainedModel):
            raise TypeError(f"model must be a model of transformers, but is {type(model).__name__}")
        if model in _ATTACHED:
            raise RuntimeError("this model is attached already; detach it first")
        self._model, self._options, self._salt = model, options, _checked_salt(salt)
        self._store = None if store is None else open_tiers(store)
        self._forward, self._generate = model.forward, getattr(model, "generate", None)
        self._turn, self._thread = threading.RLock(), _Thread()
        self._batches: weakref.WeakSet[Batch] = weakref.WeakSet()
        self._layout: object = None
        self.refresh()
        self._methods = [_Method(model, "forward", self._call)]
        if self._generate is not None:
            self._methods.append(_Method(model, "generate", self._call_generate))
        _ATTACHED.add(model)

    def __enter__(self) -> Attachment:
        return self

    def __exit__(self, *exception: object) -> None:
        self.detach()

    def detach(self) -> None:
        """Leaves the model as it was found. The caches that its calls returned stop working."""
        with self._turn:
            if self._methods:
                _ATTACHED.discard(self._model)
            while self._methods:
                self._methods.pop().restore()
            for batch in list(self._batches):
                batch.rows.end()

    def refresh(self) -> None:
        """Looks at the model anew. Call it after writing to a weight's `.data` or the config."""
        with self._turn:
            runner, weights = probe(self._model, self._forward), Weights(self._model)
            layout, model_id = (runner.layers, runner.dtype, runner.device), weights.digest()
            if layout != self._layout:
                self.cache = new_cache(runner, model_id=model_id, **self._options)
                self._prefixes = (
                    None if self._store is None else PrefixStore(self.cache, self._store)
                )
            self.cache.model_id, self._layout, self._runner = model_id, layout, runner
            self._versions, self._sample = weights.versions, weights.sample()

    def _key(self, salt: str, closely: bool) -> list[Any] | None:
        """What beside the weights must agree for tokens to be shared. It notices new weights."""
        weights = Weights(self._model)
        if weights.versions != self._versions or (closely and weights.sample() != self._sample):
            self.refresh()
        key, device = [salt], self._runner.device.type
        if weights.adapters:
            key.append(hashlib.sha256(repr(weights.adapters).encode()).hexdigest())
        if torch.is_autocast_enabled(device):
            key.append(str(torch.get_autocast_dtype(device)))
        return None if weights.varies_by_row or self._model.training else key

    def _batch_for(self, given: Any) -> Batch:
        if isinstance(given, Batch):
            if given.rows.cache.same_as(self.cache):
                return given
            if given.get_seq_length() > 0:
                raise ValueError(
                    "this cache is another model's, or this one's before it was changed"
                )
        elif given is not None and type(given) is not DynamicCache:
            refuse(f"it takes the place of a DynamicCache, but not of a {type(given).__name__}")
        elif given is not None and given.get_seq_length() > 0:
            refuse("the cache holds tokens that were computed without it; start with an empty one")
        batch = Batch.adopt(DynamicCache() if given is None else given, self.cache)
        self._batches.add(batch)
        return batch

    def _call(self, *args: Any, **arguments: Any) -> Any:
        if args:
            named = inspect.signature(self._forward).bind_partial(*args).arguments
            if twice := named.keys() & arguments.keys():
                raise TypeError(f"forward() got multiple values for argument {twice.pop()!r}")
            arguments = {**named, **arguments}
        caches = [arguments.pop(name, None) for name in CACHE_NAMES]
        given = caches[0] if caches[0] is not None else caches[1]
        salt, as_dict = arguments.pop("cache_salt", None), arguments.get("return_dict")
        keeps = arguments.get("use_cache")
        keeps = getattr(self._runner.config, "use_cache", True) if keeps is None else keeps
        arguments["return_dict"] = True
        with self._turn:
            output = self._run(given, arguments, None if salt is None else _checked_salt(salt))
        if given is None and not keeps:
            output = type(output)(**{k: v for k, v in output.items() if k not in CACHE_NAMES})
        as_dict = self._model.config.return_dict if as_dict is None else as_dict
        return output if as_dict else output.to_tuple()

    def _run(self, given: Any, arguments: dict[str, Any], salt: str | None) -> Any:
        generation = self._thread.generation
        is_new = not isinstance(given, Batch) or given.get_seq_length() == 0
        # Looking at all the weights would slow decoding, so `generate` looks first and last.
        if generation and generation.batches and given is generation.batches[0] and not is_new:
            key = generation.key
        else:
            salt = salt if salt is not None else generation.salt if generation else None
            if salt is None:
                salt = self._salt if is_new else given.user_salt
            key = self._key(salt, closely=is_new)
        batch = self._batch_for(given)
        if is_new and salt is not None:
            batch.user_salt = salt
        if generation and not any(batch is known for known in generation.batches):
            generation.key = generation.key if generation.batches else key
            generation.batches.append(batch)
        before = batch.get_seq_length()
        to_come = generation.new_tokens + _DRAFT_TOKENS if generation else 0
        output = self._runner.run(batch, arguments, key, self._prefixes, to_come)
        if batch.get_seq_length() - before >= _LEAST_PROMPT:
            try:
                batch.rows.publish(None if generation else self._prefixes)
            except BaseException:
                if batch is not given:
                    batch.rows.keep_only([])
                raise
        return output

    def _call_generate(self, *args: Any, **arguments: Any) -> Any:
        assert self._generate is not None
        salt = arguments.pop("cache_salt", None)
        given = [arguments.get(name) for name in CACHE_NAMES]
        if salt is None:
            held = [
                own.user_salt for own in given if isinstance(own, Batch) and own.get_seq_length()
            ]
            salt = held[0] if held else self._salt
        settings = [arguments.get("generation_config"), self._model.generation_config]
        limits = [arguments.get(name) for name in _LIMITS]
        limits += [getattr(own, name, None) for own in settings for name in _LIMITS]
        new_tokens = next(filter(None, limits), _DEFAULT_LIMIT)
        generation = _Generation(self._thread.generation, _checked_salt(salt), new_tokens)
        kept = list(given)
        try:
            self._thread.generation = generation
            result = self._generate(*args, **arguments)
            with self._turn:
                is_unchanged = self._key(generation.salt, closely=False) == generation.key
                for batch in generation.batches:
                    for row in [] if is_unchanged else batch.rows.list:
                        row.tokens.clear()
                    batch.rows.publish(self._prefixes)
            kept += result.values() if isinstance(result, dict) else ()
            return result
        finally:
            # A traceback would keep them alive.
            self._thread.generation = generation.outer
            for batch in generation.batches:
                if not any(batch is own for own in kept):
                    batch.rows.keep_only([])
                    batch.reset()


def _checked_salt(salt: object) -> str:
    if not isinstance(salt, str):
        raise TypeError(f"a salt must be a str, but is {type(salt).__name__}")
    return salt
