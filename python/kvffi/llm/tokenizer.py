"""Loads a checkpoint's tokenizer, with its chat template."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from . import hugging_face, text
from .checkpoint import CHAT_TEMPLATE, TOKENIZER, TOKENIZER_SETTINGS, read_json


def load_tokenizer(folder: Path) -> Any:
    """The transformers tokenizer that runs the folder's ``tokenizer.json`` as it stands."""
    settings = {
        name: read_json(folder / name) for name in TOKENIZER_SETTINGS if (folder / name).exists()
    }
    # The class of a family would swap parts of tokenizer.json for its own, which differ between
    # versions of transformers. A class in the folder is code, which is never run.
    chosen = {"tokenizer_class": "PreTrainedTokenizerFast", "auto_map": {}}
    settings["tokenizer_config.json"] = settings.get("tokenizer_config.json", {}) | chosen
    settings[TOKENIZER] = read_json(folder / TOKENIZER)
    files = {name: json.dumps(content) for name, content in settings.items()}
    if (template := folder / CHAT_TEMPLATE).exists():
        files[CHAT_TEMPLATE] = text.decode(template.read_bytes(), CHAT_TEMPLATE)
    with (
        hugging_face.calling(f"cannot read the tokenizer in {folder}") as transformers,
        hugging_face.folder_of(files) as copy,
    ):
        return transformers.AutoTokenizer.from_pretrained(
            copy, config=transformers.PreTrainedConfig(), trust_remote_code=False
        )
