"""Lists all that decides a model's keys: its modules, their attributes, tensors and adapters."""

from __future__ import annotations

import enum
import functools
import logging
import types
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import PreTrainedConfig, PreTrainedModel

from ._foreign_code import home_of, is_library

# Of a config: what says where it came from or what to return, and not what the model computes.
_INCIDENTAL = ("_name_or_path", "transformers_version", "use_cache", "dtype", "architectures")
# Of a module: what is looked at elsewhere, or changes no key.
_BOOKKEEPING = {
    *vars(torch.nn.Module()),
    *("forward", "generate", "generation_config", "name_or_path", "all_tied_weights_keys"),
    *("generate_batch", "init_continuous_batching", "_cached_continuous_batching_manager"),
    *("loss_type", "rope_deltas", "gradient_checkpointing", "_gradient_checkpointing_func"),
    *("prepare_inputs_for_generation", "_is_hf_initialized", "_compiled_call_impl"),
    *("_hf_hook", "_old_forward", "to", "cuda"),  # accelerate sets these
}
# PEFT's adapters are switched often, so their state goes into the salt and not into the model id.
_ADAPTER_STATE = ("active_adapters", "disable_adapters", "merged_adapters", "scaling")
ADAPTER_FIELDS = {"_active_adapter", "_disable_adapters", "merged_adapters", "scaling"}
_PLAIN = (type(None), bool, int, float, str)
_ARRAY_FACTS = (np.generic, np.dtype, torch.dtype, torch.device, torch.qscheme, torch.layout)
_BY_REPR = (*_PLAIN, *_ARRAY_FACTS, complex, bytes, slice, range, type(...), enum.Enum)
_BY_NAME = (type, types.ModuleType, types.BuiltinFunctionType, logging.Logger)
PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)


class _UnreadableError(Exception):
    pass


class Facts(NamedTuple):
    """Of one module, without its children."""

    kind: type
    attributes: dict[str, object]
    """Each as nested lists of text and numbers. Its tensors are only mentioned."""
    unsaved: list[int]
    """Its tensors that a checkpoint would not hold as they are, by their place in `tensors`."""


def essence(config: Any) -> Any:
    """A config without what is incidental. Store keys depend on this form."""
    if isinstance(config, PreTrainedConfig):
        config = config.to_dict()
    if not isinstance(config, dict):
        return config
    return [
        [name, essence(config[name]) if isinstance(config[name], dict) else config[name]]
        for name in sorted(config, key=str)
        if name not in _INCIDENTAL and not str(name).startswith("output_")
    ]


def _has_adapters(module: Any) -> bool:
    """For a whole model, `active_adapters` is a method."""
    kind = type(module)
    return isinstance(getattr(kind, "active_adapters", None), property) and hasattr(
        kind, "disable_adapters"
    )


def rewritten_by_rope(module: Any) -> dict[str, str]:
    """What dynamic RoPE and longrope rewrite in a call, each with the attribute that decides it."""
    kinds = vars(module).get("rope_type")
    if kinds is None:
        return {}
    stand_ins = {}
    for layers, kind in kinds.items() if isinstance(kinds, dict) else [("", kinds)]:
        prefix = layers and f"{layers}_"
        if "dynamic" in str(kind):
            stand_ins[f"{prefix}max_seq_len_cached"] = "original_max_seq_len"
        longest = getattr(module, f"{prefix}max_seq_len_cached", 0)
        if kind == "longrope" or longest > getattr(module, "original_max_seq_len", longest):
            stand_ins[f"{prefix}inv_freq"] = f"{prefix}original_inv_freq"
    return {name: other for name, other in stand_ins.items() if hasattr(module, other)}


class Description:
    """One look at a model. It reads no plain tensor's contents.

    Args:
        usual: The facts of a newly made model, by path. An attribute that such a module lacks is
            one that its code does not read, such as a tokenizer that the user keeps on the model.
    """

    def __init__(self, model: Any, usual: Mapping[str, Facts]) -> None:
        self.modules: dict[str, Any] = {}
        """By path. One that the tree has twice is here once."""
        self.facts: dict[str, Facts] = {}
        self.tensors: list[torch.Tensor] = []
        """The distinct plain tensors, those inside packed and subclassed weights included."""
        self.saved: list[int] = []
        """The plain parameters and persistent buffers, in order, by their place in `tensors`."""
        self.adapters: list[str] = []
        """Which are in use, and how. Empty for a model without any."""
        self.configs: list[Any] = []
        self.unreadable: str | None = None
        """The first attribute whose contents are hidden."""
        self._places: dict[int, int] = {}
        self._unsaved: list[int] = []
        self._described: dict[int, tuple[object, object]] = {}
        self._paths: dict[int, str] = {}
        tree = list(model.named_modules(remove_duplicate=False))
        for path, module in tree:
            if self._paths.setdefault(id(module), path) == path:
                self.modules[path] = module
        for path, module in tree:
            if path in self.modules:
                self.facts[path] = self._facts_of(path, module, usual.get(path))
            else:
                self.facts[path] = Facts(type(module), {"same as": self._paths[id(module)]}, [])

    def _facts_of(self, path: str, module: Any, usual: Facts | None) -> Facts:
        kind, self._unsaved = type(module), []
        attributes: dict[str, object] = {}
        values = {name: vars(module)[name] for name in self._attribute_names(module, usual)}
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if _is_plain(tensor) and name not in module._non_persistent_buffers_set:
                self.saved.append(self._place_of(tensor))
                attributes[name] = "saved"
            else:
                values[name] = tensor
        for name, other in rewritten_by_rope(module).items():
            if name in values:
                values[name] = getattr(module, other)
        if not is_library(kind.__module__):
            values["__class__"] = kind
        for name, value in values.items():
            try:
                attributes[name] = self._describe(value)
            except (_UnreadableError, RecursionError):
                self.unreadable = self.unreadable or f"{path}.{name}".lstrip(".")
        return Facts(kind, attributes, self._unsaved)

    def _attribute_names(self, module: Any, usual: Facts | None) -> Collection[str]:
        kind, names = type(module), vars(module).keys() - _BOOKKEEPING
        if isinstance(module, PreTrainedModel):
            names = {name for name in names if not name.startswith("_")}
        elif "_active_adapter" in names and _has_adapters(module):
            self.adapters.append(repr([getattr(module, name, None) for name in _ADAPTER_STATE]))
            names -= ADAPTER_FIELDS
        if usual is not None and usual.kind is kind and is_library(kind.__module__):
            names = {name for name in names if name in usual.attributes or hasattr(kind, name)}
        return sorted(names)

    def _place_of(self, tensor: torch.Tensor) -> int:
        place = self._places.setdefault(id(tensor), len(self.tensors))
        if place == len(self.tensors):
            self.tensors.append(tensor)
        return place

    def _describe(self, value: Any) -> object:
        if type(value) in _PLAIN:
            return value
        if _is_plain(value):
            self._unsaved.append(self._place_of(value))
            return ["tensor"]
        if isinstance(value, _BY_REPR):
            return [repr(value)]
        if id(value) in self._paths:
            return ["module", self._paths[id(value)]]
        if isinstance(value, list | tuple):
            return ["list", *map(self._describe, value)]
        if isinstance(value, set | frozenset):
            return ["set", *sorted(repr(self._describe(item)) for item in value)]
        if type(value) is dict:
            return ["dict", *map(self._describe, value.items())]
        if id(value) not in self._described:
            # The value is kept so that its id is not used again. Objects may refer to themselves.
            self._described[id(value)] = value, ["itself"]
            self._described[id(value)] = value, self._describe_object(value)
        return self._described[id(value)][1]

    def _describe_object(self, value: Any) -> object:
        if isinstance(value, PreTrainedConfig):
            self.configs.append(value)
            return essence(value)
        if isinstance(value, type) and not is_library(value.__module__):
            members = {k: v for k, v in vars(value).items() if k not in _CLASS_BOOKKEEPING}
            return self._describe([value.__qualname__, value.__bases__, members])
        if isinstance(value, _BY_NAME):
            return ["named", getattr(value, "__module__", None), getattr(value, "__name__", None)]
        return [type(value).__name__, self._describe(self._contents(value))]

    def _contents(self, value: Any) -> object:
        if isinstance(value, torch.Tensor):
            return self._tensor_contents(value)
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            data = torch.from_numpy(np.frombuffer(bytearray(value.tobytes()), np.uint8))
            return [value.dtype, value.shape, data]
        if isinstance(value, torch.ScriptObject) and value._has_method("__getstate__"):
            return value.__getstate__()  # as quantize_dynamic packs its weights
        if isinstance(value, types.FunctionType):
            return _function_contents(value)
        if isinstance(value, types.MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, staticmethod | classmethod):
            return value.__func__
        if isinstance(value, property):
            return value.fget
        if isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, types.CodeType):
            return [value.co_code, value.co_consts, value.co_names]
        if isinstance(value, dict):
            return [type(value), dict(value.items()), getattr(value, "__dict__", None)]
        # An object holds no more than its `__dict__` unless a base is written in C or has slots.
        if hasattr(value, "__dict__") and type(value).__basicsize__ <= _LEAST_OBJECT_BYTES:
            return [type(value), vars(value)]
        raise _UnreadableError

    def _tensor_contents(self, tensor: Any) -> object:
        kind = type(tensor)
        if kind not in PLAIN_TENSORS:
            inner = vars(tensor)
            if kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
                with torch._C.DisableTorchFunctionSubclass():
                    return [kind, inner, tensor.as_subclass(torch.Tensor)]
            # It only wraps other tensors. If it has none, then it keeps its numbers elsewhere.
            if not any(isinstance(value, torch.Tensor) for value in inner.values()):
                raise _UnreadableError
            return [kind, inner, tensor.dtype, tensor.shape]
        if not tensor.is_quantized:
            return tensor.detach().to_dense()
        if tensor.qscheme() in (torch.per_tensor_affine, torch.per_tensor_symmetric):
            return [tensor.int_repr(), tensor.q_scale(), tensor.q_zero_point()]
        scales = [tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()]
        return [tensor.int_repr(), tensor.q_per_channel_axis(), *scales]


_CLASS_BOOKKEEPING = {"__dict__", "__weakref__", "__doc__", "__module__", "__annotations__"}
_CLASS_BOOKKEEPING |= {"__dataclass_fields__", "__dataclass_params__", "__slotnames__", "_abc_impl"}
_LEAST_OBJECT_BYTES = max(torch.nn.Module.__basicsize__, types.SimpleNamespace.__basicsize__)


def _is_plain(tensor: Any) -> bool:
    return (
        type(tensor) in PLAIN_TENSORS and tensor.layout is torch.strided and not tensor.is_quantized
    )


def _function_contents(function: types.FunctionType) -> object:
    """A library's function by name. Any other with its code, and the variables that it can read."""
    if is_library(home_of(function)):
        return [home_of(function), function.__qualname__, getattr(function, "__wrapped__", None)]
    codes = [function.__code__]
    for code in codes:
        codes += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
    names = {name for code in codes for name in code.co_names}
    named = {
        name: function.__globals__[name] for name in sorted(names & function.__globals__.keys())
    }
    try:
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:  # a variable that is not assigned yet
        raise _UnreadableError from None
    return [function.__code__, function.__defaults__, function.__kwdefaults__, cells, named]
