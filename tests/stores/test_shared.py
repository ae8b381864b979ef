"""A store in memory is refused wherever someone else would have to find it."""

import pytest

import kvffi
from kvffi.cli import main


@pytest.mark.parametrize(
    "command", ["generate hi", "prefill hi --request 1", "decode --request 1 --timeout 0"]
)
def test_commands(command, capsys, tmp_path):
    assert main([*command.split(), "--model", str(tmp_path), "--store", " Memory://"]) == 1
    assert "belongs to one process" in capsys.readouterr().err


def test_workers():
    with kvffi.disco.Session() as session:
        session.import_module("disco.on_workers")
        cache = kvffi.disco.ShardedCache(session, session.call("tests.new_cache"), model_id="m")
        with pytest.raises(ValueError, match="belongs to one process"):
            cache.attach_store("memory://", rank=0)
