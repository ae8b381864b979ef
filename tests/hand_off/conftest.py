import pytest

import kvffi
from llm.fixtures import compile_folder, tiny_folder  # noqa: F401


@pytest.fixture
def folder(tmp_path):
    return kvffi.open_store(tmp_path / "store")
