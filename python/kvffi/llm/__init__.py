"""A small host for Llama models, which shows how to drive the cache. Not a stable interface."""

from importlib.util import find_spec

for _name in ("bs4", "huggingface_hub", "jinja2", "safetensors", "tokenizers", "transformers"):
    if find_spec(_name) is None:
        raise ImportError(
            f'the bundled model needs {_name}; run `pip install ".[llm]"` in a clone of kvffi'
        )
