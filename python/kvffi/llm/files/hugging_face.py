"""Lets transformers read a model's files: quietly, and without running any code of the model's."""

from __future__ import annotations

import difflib
import json
import logging
import re
import tempfile
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ... import _native

_QUIET = threading.RLock()  # logging levels and warning filters are the whole process's
_MOST_LAYERS = _native.constants()["kMaxLayers"]  # transformers makes lists of that length
# Each count of a `LlamaConfig`, and its name in config.json.
COUNTS = {
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "hidden": "hidden_size",
    "intermediate": "intermediate_size",
    "vocab": "vocab_size",
    "context": "max_position_embeddings",
}


def _never(record: logging.LogRecord) -> bool:
    return False


@contextmanager
def calling(failure: str) -> Iterator[Any]:
    """Gives the transformers module, silenced. Its errors become a ValueError after `failure`.

    The import takes seconds, so it waits until here.
    """
    log = logging.getLogger("transformers")
    with _QUIET, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        log.addFilter(_never)  # the import sets the level itself, and warns if PyTorch is absent
        try:
            import transformers
        finally:
            log.removeFilter(_never)
        level = log.level
        log.setLevel(logging.CRITICAL)
        try:
            yield transformers
        except Exception as error:  # it has no error type of its own
            reason = f"it has no {error}" if isinstance(error, KeyError) else str(error)
            raise ValueError(f"{failure}: {' '.join(reason.split())}") from error
        finally:
            log.setLevel(level)


@contextmanager
def folder_of(files: Mapping[str, str]) -> Iterator[str]:
    """A folder with only these texts, in UTF-8: the one encoding that transformers reads."""
    with tempfile.TemporaryDirectory(prefix="kvffi-") as folder:
        for name, text in files.items():
            Path(folder, name).write_text(text, "utf-8")
        yield folder


def _families() -> list[str]:
    with calling("cannot list the families of transformers") as transformers:
        return list(transformers.CONFIG_MAPPING.keys())


def knows(model_type: object) -> bool:
    """Whether the installed transformers has this family."""
    return isinstance(model_type, str) and model_type in _families()


def nearest_family(model_type: object) -> str | None:
    """The family that a misspelt `model_type` may have meant."""
    spelling = str(model_type).strip().lower()
    return next(iter(difflib.get_close_matches(spelling, _families(), n=1, cutoff=0.8)), None)


def count(name: str, value: object) -> int:
    """`value`, which must be a whole number above 0."""
    if value is None:
        raise ValueError(f"the model's config has no {name!r}")
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, int) or value <= 0:
        raise ValueError(
            f"{name!r} in the model's config must be a positive whole number, not {value!r}"
        )
    if name == "num_hidden_layers" and value > _MOST_LAYERS:
        raise ValueError(f"a model may have at most {_MOST_LAYERS:,} layers, not {value:,}")
    return value


def kv_head_count(value: object, heads: int) -> int:
    """`value`, which must divide `heads`. None means as many as those."""
    kv_heads = heads if value is None else count("num_key_value_heads", value)
    if heads % kv_heads:
        raise ValueError(f"the model's config has {kv_heads} KV heads, which do not divide {heads}")
    return kv_heads


def _typed(fields: Mapping[str, Any], families: Any) -> dict[str, Any]:
    """Gives each number the type that transformers requires. JSON does not tell 1 from 1.0."""
    model_type = fields.get("model_type")
    known = isinstance(model_type, str) and model_type in families
    declared = getattr(families[model_type], "__dataclass_fields__", {}) if known else {}

    def typed(name: str, value: Any) -> Any:
        if name == "text_config" and isinstance(value, dict):
            return _typed(value, families)
        if isinstance(value, list):
            return [typed(name, entry) for entry in value]
        if type(value) not in (int, float):
            return value
        if name in COUNTS.values() and value:
            return count(name, value)
        kinds = (
            re.findall(r"\b(?:int|float)\b", str(declared[name].type)) if name in declared else []
        )
        if set(kinds) == {"float"}:
            return float(value)
        return int(value) if set(kinds) == {"int"} and float(value).is_integer() else value

    return {name: typed(name, value) for name, value in fields.items()}


def load_config(fields: Mapping[str, Any]) -> Any:
    """The transformers config of a family that it `knows`, with that family's defaults."""
    with calling("transformers cannot read the model's config") as transformers:
        typed = _typed(fields, transformers.CONFIG_MAPPING)
        width = typed.get("hidden_size")
        heads = typed.get("num_attention_heads")
        own_width = typed["model_type"] == "llama" and typed.get("head_dim") and width and heads
        if own_width:  # it insists that heads divide the width, even with a size of their own
            typed["hidden_size"] = count("hidden_size", width) * count("num_attention_heads", heads)
        with folder_of({"config.json": json.dumps(typed)}) as folder:
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if own_width:
        config.hidden_size = width
    return config
