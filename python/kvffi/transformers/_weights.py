"""Names a model's weights, and notices when they or its adapters change."""

from __future__ import annotations

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from ._masks import refuse

# Of a config: what says where it came from or what to return, and not what the model computes.
_INCIDENTAL = ("_name_or_path", "transformers_version", "use_cache", "dtype", "architectures")
_ADAPTER_STATE = ("active_adapters", "disable_adapters", "merged_adapters", "scaling")


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().reshape(-1).contiguous().view(torch.uint8)


class Weights:
    """One look at a model. It reads no tensor's contents until asked."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._tensors: list[torch.Tensor] = []
        self.adapters: list[str] = []
        """Which are in use, and how. Empty for a model without any."""
        self.varies_by_row = False
        for module in model.modules():
            self._tensors += filter(_is_there, module._parameters.values())
            if module._buffers:  # the others are derived, and RoPE rewrites its own in every call
                skipped = module._non_persistent_buffers_set
                self._tensors += (
                    b
                    for name, b in module._buffers.items()
                    if name not in skipped and b is not None
                )
            kind = type(module)
            if hasattr(kind, "active_adapters") and hasattr(kind, "disable_adapters"):
                self._note_adapter(module)
        self.versions = [
            (t.data_ptr(), t.dtype, 0 if t.is_inference() else t._version) for t in self._tensors
        ]

    def _note_adapter(self, module: Any) -> None:
        state = [getattr(module, name, None) for name in _ADAPTER_STATE]
        if not callable(state[0]):  # as it is for a whole model
            self.adapters.append(repr(state))
            self.varies_by_row |= bool(module._forward_pre_hooks)  # how `adapter_names` arrives

    def sample(self) -> bytes:
        """The middle of each tensor. It tells most raw writes, which no version counts."""
        middles: dict[Any, list[torch.Tensor]] = {}
        for tensor in self._tensors:
            plain = tensor.detach()
            flat = plain.view(-1) if plain.is_contiguous() else plain[0].flatten()
            middles.setdefault((flat.device, flat.dtype), []).append(flat[len(flat) // 2 :][:8])
        return b"".join(
            _bytes_of(torch.cat(own)).cpu().numpy().tobytes() for own in middles.values()
        )

    def digest(self) -> str:
        """Of all that decides the keys: the class, the config and every tensor."""

        def digest_of(tensor: torch.Tensor) -> str:
            data = _bytes_of(tensor).cpu().numpy()
            return f"{tensor.dtype} {list(tensor.shape)} {hashlib.sha256(data).hexdigest()}"

        if any(tensor.is_meta for tensor in self._tensors):
            refuse("some of the model's weights are offloaded")
        with ThreadPoolExecutor(torch.get_num_threads()) as threads:
            tensors = list(threads.map(digest_of, self._tensors))
        facts = [type(self._model).__name__, _essence(self._model.config.to_dict()), tensors]
        return hashlib.sha256(json.dumps(facts, default=str).encode()).hexdigest()


def _is_there(tensor: torch.Tensor | None) -> bool:
    return tensor is not None


def _essence(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return [
        [name, _essence(config[name])]
        for name in sorted(config, key=str)
        if name not in _INCIDENTAL and not str(name).startswith("output_")
    ]
