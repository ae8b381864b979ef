"""A small host for Llama models, which shows how to drive the cache. Not a stable interface."""

from importlib.util import find_spec

for _name in ("huggingface_hub", "jinja2", "safetensors", "tokenizers"):
    if find_spec(_name) is None:
        raise ImportError(
            f'the bundled model needs {_name}; run `pip install ".[llm]"` in a clone of kvffi'
        )
