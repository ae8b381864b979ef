"""A model's files, in a folder or on the Hugging Face hub."""

from __future__ import annotations

import errno
import json
import os
from pathlib import Path
from typing import Any

import huggingface_hub
import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16, for safetensors)
import safetensors
from huggingface_hub import errors as hub_errors
from numpy.typing import NDArray

from .config import LlamaConfig

_CONFIG = "config.json"
_INDEX = "model.safetensors.index.json"
_SMALL_FILES = [
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    _INDEX,
]


def read_json(path: Path) -> dict[str, Any]:
    """A JSON object, in any Unicode encoding."""
    try:
        value = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{path} must hold a JSON object")
    return value


def _local_path(name: str) -> Path | None:
    """The path that `name` is or was meant to be, or None for a hub name."""
    path = Path(name).expanduser()
    if name and path.exists():
        return path
    if not name or name.startswith((".", "/", "~")) or name.endswith(("/", ".json")):
        raise FileNotFoundError(errno.ENOENT, "no such model", name)
    return None


def _download(name: str, patterns: list[str]) -> Path:
    try:
        return Path(str(huggingface_hub.snapshot_download(name, allow_patterns=patterns)))
    except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError):
        raise FileNotFoundError(
            f"{name!r} is neither a folder nor a model on the Hugging Face hub; "
            "for a gated or private one, log in with `hf auth login`"
        ) from None
    except Exception as error:  # the hub's HTTP client has errors of its own
        reason = str(error).strip().partition("\n")[0]
        raise OSError(f"{name!r} is not a folder, and downloading it failed: {reason}") from error


def find_config(name: str) -> Path:
    """The ``config.json`` of a hub name, a folder or that file. Nothing else is downloaded."""
    path = _local_path(name)
    if path is not None:
        return path / _CONFIG if path.is_dir() else path
    try:
        cached = huggingface_hub.try_to_load_from_cache(name, _CONFIG)
    except hub_errors.HFValidationError:
        cached = None
    return Path(cached) if isinstance(cached, str) else _download(name, [_CONFIG]) / _CONFIG


def _weight_files(folder: Path) -> list[Path]:
    if not (folder / _INDEX).exists():
        return [folder / "model.safetensors"]
    names = read_json(folder / _INDEX).get("weight_map")
    if not isinstance(names, dict):
        raise ValueError(f"{folder / _INDEX} has no weight_map")
    return [folder / name for name in sorted({str(name) for name in names.values()})]


class Checkpoint:
    """A Llama checkpoint. The network is used only when its files are missing."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        self.name = os.fspath(name)
        config = find_config(self.name)
        self.folder = config.parent
        self.config = LlamaConfig.parse(read_json(config))
        complete = all(path.exists() for path in _weight_files(self.folder))
        if not complete and _local_path(self.name) is None:
            # The weights come last, so that their presence means that nothing is missing.
            self.folder = _download(self.name, [_CONFIG, *_SMALL_FILES])
            _download(self.name, [path.name for path in _weight_files(self.folder)])
        self.files = _weight_files(self.folder)
        for path in self.files:
            if not path.is_file():
                raise FileNotFoundError(errno.ENOENT, "the model lacks its weights", str(path))

    def read(self, name: str, shape: tuple[int, ...]) -> NDArray[Any]:
        """One tensor, which must have this shape."""
        for path in self.files:
            try:
                with safetensors.safe_open(path, framework="numpy") as file:
                    if name not in file.keys():  # noqa: SIM118  (it is no mapping)
                        continue
                    array: NDArray[Any] = file.get_tensor(name)
            except (safetensors.SafetensorError, TypeError, AttributeError) as error:
                raise ValueError(f"cannot read {name} from {path}: {error}") from None
            if array.dtype.name not in ("float16", "bfloat16", "float32") or array.shape != shape:
                raise ValueError(
                    f"{name} should be floats of shape {shape}, going by config.json, "
                    f"but is {array.dtype} of shape {array.shape}"
                )
            return array
        raise ValueError(f"the weights in {self.folder} lack {name}")
