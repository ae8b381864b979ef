"""These tests need PyTorch, which `make test-torch` installs. There they are never skipped."""

import importlib.util
import os

import pytest

if not os.environ.get("KVFFI_TEST_TORCH") and importlib.util.find_spec("torch") is None:
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(autouse=True)
def without_gradients():
    import torch

    with torch.no_grad():
        yield


@pytest.fixture
def short_chunks(monkeypatch):
    """Prefills 48 tokens at a time, so that short prompts take several passes."""
    from kvffi.transformers import _probe

    monkeypatch.setitem(_probe._CHUNK_TOKENS, "cpu", 48)
