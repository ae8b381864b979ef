import pytest

from kvffi.llm.model import Model
from llm.fixtures import compile_folder, smol_folder, tiny_folder  # noqa: F401


@pytest.fixture
def tiny(tiny_folder):  # noqa: F811
    return Model(tiny_folder)


@pytest.fixture(scope="session")
def smol(smol_folder):  # noqa: F811
    return Model(smol_folder)
