"""A small host for Llama models, which shows how to drive the cache. Not a stable interface."""

from .. import _extras

_MODULES = ("bs4", "huggingface_hub", "jinja2", "safetensors", "tokenizers", "transformers")
_extras.require("llm", "the bundled model", *_MODULES)
