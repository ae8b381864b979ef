"""A build with CUDA and one without, each where CUDA cannot be used."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

import kvffi
from kvffi import _ffi, vllm
from native import CPP
from reference import make_cache

CUDA = _ffi.get("kvffi.build_info")()["cuda"]


def test_the_build_follows_the_compiler_and_the_option():
    option = os.environ.get("KVFFI_CUDA", "").upper()
    if option not in ("ON", "OFF"):
        pytest.skip("KVFFI_CUDA does not say what the build should have")
    assert (CUDA == "not built") == (option == "OFF")


@pytest.mark.skipif(shutil.which("readelf") is None, reason="needs readelf")
def test_the_library_neither_needs_nor_exports_cuda():
    command = ["readelf", "--dynamic", "--dyn-syms", "--wide", _ffi.library_path()]
    text = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert "libtvm_ffi" in text
    assert "libcuda" not in text
    assert "cudaMalloc" not in text


@pytest.mark.skipif(CUDA.endswith((" GPU", " GPUs")), reason="there is a GPU")
def test_without_a_gpu_the_cpu_is_the_default_and_cuda_names_what_is_missing(monkeypatch):
    monkeypatch.delenv("KVFFI_DEVICE", raising=False)
    assert str(vllm.allocate_kv_cache(8, 1, 1, 16, 1)[0].device) == "cpu:0"
    missing = "built without CUDA.*KVFFI_CUDA=ON" if CUDA == "not built" else "driver|device|sm_"
    with pytest.raises(RuntimeError, match=missing):
        vllm.allocate_kv_cache(8, 1, 1, 16, 1, device="cuda")
    with pytest.raises(RuntimeError, match=missing):
        make_cache(device="cuda")
    monkeypatch.setenv("KVFFI_DEVICE", "cuda")
    with pytest.raises(RuntimeError, match=missing):
        vllm.allocate_kv_cache(8, 1, 1, 16, 1)


@pytest.mark.parametrize("name", ["gpu", "cuda:", "cuda:1x", "cuda:99999999999", "\x1b[2J"])
def test_an_unknown_default_device(monkeypatch, name):
    monkeypatch.setenv("KVFFI_DEVICE", name)
    with pytest.raises(ValueError, match="must be cpu, cuda or cuda:N") as error:
        vllm.allocate_kv_cache(8, 1, 1, 16, 1)
    assert "\x1b" not in str(error.value)


def test_other_kinds_of_device_are_refused():
    with pytest.raises(ValueError, match="must be cpu or cuda"):
        vllm.allocate_kv_cache(8, 1, 1, 16, 1, device="vulkan")
    with pytest.raises(ValueError, match="must be cpu or cuda"):
        make_cache(device="vulkan")


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_no_fused_product_makes_the_quantizer_round_otherwise_than_the_cpus(tmp_path):
    source = Path(__file__).parent / "quantize.cu"
    options = ["-std=c++20", "--Werror=all-warnings", f"-I{CPP}", "-arch=sm_80", "--ptx"]
    subprocess.run(["nvcc", *options, source, "-o", tmp_path / "ptx"], check=True)
    assert "fma" not in (tmp_path / "ptx").read_text()


@pytest.mark.parametrize("devices", [(), "gpu", ["cpu", "cuda:1"]])
def test_install_refuses_other_devices(devices):
    with pytest.raises(ValueError, match="devices m"):
        kvffi.install(devices=devices)
