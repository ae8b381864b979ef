import pytest

from disco.sessions import opened
from llm.fixtures import compile_folder, smol_folder, tiny_folder  # noqa: F401


@pytest.fixture(scope="package", autouse=True)
def one_thread_a_worker():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TVM_NUM_THREADS", "1")
        yield


@pytest.fixture(scope="package", params=["threaded", "process", "socket"])
def session(request, compile_folder):  # noqa: F811
    """Two stages of two shards."""
    with opened(request.param, shards=2, stages=2) as (session, _):
        yield session
