"""A compiled model's functions, in this process or on the workers of a Disco session."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import Any

import tvm_ffi

from . import _ffi
from ._arrays import Array, DtypeLike, device_or_cpu, dtype_name, readable
from ._numbers import Integers, integer, integers


def _path(path: Any) -> Any:
    """A path as a string. Anything else may be a reference to a path on each worker."""
    return os.fspath(path) if isinstance(path, os.PathLike) else path


@tvm_ffi.register_object("kvffi.FunctionTable")
class FunctionTable(tvm_ffi.Object):
    """Resolves a model's functions once: ``table["decode"](embedding, cache, params)``.

    With a session, a call runs on every worker and returns when all have finished. A number comes
    back as it is, and any other result as a reference that later calls accept. An error on any
    worker is raised in the caller.

    Args:
        library: The compiled model's path, or ``system://prefix`` for one that is linked in.
        device: Where the model runs; the CPU by default. Workers use their own default device.
        config: The host's configuration of the model, as a mapping or JSON text.
        session: A Disco session of ``shards * stages`` workers.
        shards: Tensor-parallel shards, as compiled.
        stages: Pipeline stages, as compiled.
    """

    def __init__(
        self,
        library: str | os.PathLike[str] | tvm_ffi.Object,
        device: tvm_ffi.Device | str | None = None,
        config: Mapping[str, Any] | str | None = None,
        *,
        session: Any = None,
        shards: int = 1,
        stages: int = 1,
    ) -> None:
        import tvm  # noqa: F401  (its runtime runs the model)

        _ffi.construct(
            self,
            "kvffi.function_table.create",
            _path(library),
            device_or_cpu(device),
            config if isinstance(config, str) else json.dumps(dict(config or {})),
            getattr(session, "disco", session),
            integer("shards", shards),
            integer("stages", stages),
        )

    def _call(self, method: str, *args: Any) -> Any:
        return _ffi.get(f"kvffi.function_table.{method}")(self, *args)

    @property
    def metadata(self) -> dict[str, Any]:
        """What the model's ``_metadata`` function says."""
        return dict(json.loads(self._call("metadata")))

    @property
    def config(self) -> dict[str, Any]:
        """The configuration that the table was given."""
        return dict(json.loads(self._call("config")))

    def __contains__(self, name: str) -> bool:
        """Whether there is a function of this name."""
        return bool(self._call("contains", name))

    def __getitem__(self, name: str) -> tvm_ffi.Function:
        """The function of this name, or a `KeyError` that names it."""
        function: tvm_ffi.Function = self._call("get", name)
        return function

    def load_params(self, folder: str | os.PathLike[str] | tvm_ffi.Object) -> Any:
        """Load the weights in a folder with a ``tensor-cache.json``; each worker reads its own."""
        return self._call("load_params", _path(folder))

    def empty(self, shape: Integers, dtype: DtypeLike, *, worker0_only: bool = False) -> Any:
        """A new tensor: here, on every worker, or on worker 0 only."""
        kind = tvm_ffi.dtype(dtype_name(dtype))
        return self._call("empty", integers("shape", shape), kind, bool(worker0_only))

    def copy_to_worker0(
        self,
        array: Array,
        key: str,
        max_shape: Integers,
        *,
        local_only: bool = False,
    ) -> Any:
        """Copy a host array into the buffer kept under `key`, and return a view of its shape.

        The first call for a key reserves `max_shape`, and the next one overwrites the view.
        `local_only` keeps the buffer in this process even when there is a session.
        """
        source = readable("array", array)
        shape = integers("max_shape", max_shape)
        return self._call("copy_to_worker0", source, key, shape, bool(local_only))

    def from_worker0(self, value: Any) -> Any:
        """Worker 0's value of a reference, without a copy. Any other value is returned as it is."""
        return self._call("from_worker0", value)

    def session_function(self, function: str | tvm_ffi.Object) -> tvm_ffi.Function:
        """A global function's name, or a reference to a function on the workers, as a callable."""
        wrapped: tvm_ffi.Function = self._call("session_function", function)
        return wrapped

    def debug_call_func_on_all_workers(self, name: str, argument: str | None = None) -> None:
        """Call the global function `name` wherever the model runs."""
        self._call("debug_call_func_on_all_workers", name, argument)
