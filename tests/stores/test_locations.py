"""Paths and URLs, and the passwords in them."""

import shutil
import subprocess
import sys
import traceback

import pytest

import kvffi
from valkey_server import ValkeyServer

SECRET = "hunter2"


def test_ways_to_name_a_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    folder = tmp_path / "my store"
    for location in (folder, "my store", "./my store/", "~/my store", folder.as_uri()):
        assert str(kvffi.open_store(location)) == str(folder)
    assert str(kvffi.open_store("./redis:6379")) == str(tmp_path / "redis:6379")


@pytest.mark.parametrize(
    "location",
    [
        "",
        "127.0.0.1:1",
        "redis://",
        "redis:/:{}@127.0.0.1:1",
        "redis//:{}@127.0.0.1:1",
        ":{}@127.0.0.1:1",
        "http://me:{}@127.0.0.1:1",
        "redis://:{}/x@127.0.0.1:1",
        "redis://127.0.0.1:1#{}@127.0.0.1:1",
        "redis://127.0.0.1:1?{}@127.0.0.1:1",
        "redis://:[{}@127.0.0.1:1",
        "redis://127.0.0.1:{}",
        "redis://127.0.0.1:1/{}",
        "redis://127.0.0.1:1?pasword={}",
        "redis://:{}@127.0.0.1:1?db=x",
    ],
)
def test_a_bad_url_is_refused_and_not_repeated(location):
    pytest.importorskip("valkey")
    with pytest.raises(ValueError, match="location|URL") as caught:
        kvffi.open_store(location.format(SECRET))
    assert SECRET not in "".join(traceback.format_exception(caught.value))


@pytest.mark.usefixtures("valkey_server")
def test_passwords_work_and_are_never_shown(tmp_path_factory):
    socket = tmp_path_factory.mktemp("unix") / "s"
    with (
        ValkeyServer("--requirepass", f"{SECRET}/@", "--unixsocket", socket) as server,
        ValkeyServer("--rename-command", "AUTH", "") as echoing,
    ):
        host, password = f"127.0.0.1:{server.port}", f"{SECRET}%2F%40"
        for url in (
            f"valkey://:{password}@{host}",
            f" REDIS://default:{password}@{host}/1 ",
            f"redis://{host}/2?password={password}",
            f"unix://{socket}?db=3&password={password}",
        ):
            with kvffi.open_store(url) as store:
                assert store.put("key", b"x", replace=False)
                assert SECRET not in f"{store} {store!r}"
        for port in (server.port, echoing.port):
            store = kvffi.open_store(f"valkey://:{SECRET}@127.0.0.1:{port}")
            with pytest.raises(kvffi.StoreError, match=f"valkey://127.0.0.1:{port}") as caught:
                store.get("key")
            assert SECRET not in "".join(traceback.format_exception(caught.value))


@pytest.mark.usefixtures("valkey_server")
@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not installed")
def test_tls_checks_the_certificate_and_its_name(tmp_path):
    key, certificate, port = tmp_path / "key", tmp_path / "certificate", ValkeyServer().port
    request = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=other"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True)
    files = ("--tls-cert-file", certificate, "--tls-key-file", key)
    with ValkeyServer("--tls-port", str(port), *files, "--tls-auth-clients", "no"):
        url = f"valkeys://127.0.0.1:{port}"
        trusting = f"{url}?ssl_ca_certs={certificate}"
        assert kvffi.open_store(f"{trusting}&ssl_check_hostname=no").put("key", b"x")
        for location, message in ((url, "self.signed"), (trusting, "mismatch")):
            with pytest.raises(kvffi.StoreError, match=message):
                kvffi.open_store(location).get("key")


def test_the_c_parser_is_used():
    assert pytest.importorskip("valkey.utils").LIBVALKEY_AVAILABLE


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "valkey", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[valkey\]"'):
        kvffi.open_store("valkey://127.0.0.1:1")
