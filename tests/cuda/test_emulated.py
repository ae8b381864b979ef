"""Runs the GPU's tests with no GPU: the CUDA code is built for the CPU, on emulator/.

The result is preloaded, and so takes the place of the library's own CUDA part, if that has one.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
SANITIZE = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


def gcc(*arguments):
    flags = ["-std=c++20", "-O1", "-g1", "-fPIC", "-Wall", "-Wno-unknown-pragmas", "-Werror"]
    command = ["g++", *flags, f"-I{HERE / 'emulator'}", f"-I{ROOT / 'cpp'}", *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def build_emulator(folder):
    kernels, library = folder / "kernels.o", folder / "emulator.so"
    gcc(
        *SANITIZE,
        "-fno-strict-aliasing",
        "-xc++",
        "-c",
        ROOT / "cpp/backend/cuda/api.cu",
        "-o",
        kernels,
    )
    sources = HERE.glob("emulator/*.cc")
    gcc("-shared", "-fcf-protection=none", kernels, *sources, "-lasan", "-lubsan", "-o", library)
    return library


@pytest.mark.skipif(shutil.which("g++") is None, reason="the emulator needs g++ 12 or later")
def test_on_the_emulator(tmp_path):
    environment = os.environ | {
        "LD_PRELOAD": f"{gcc('-print-file-name=libasan.so')} {build_emulator(tmp_path)}",
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0",
        "KVFFI_DEVICE": "",
    }
    files = [HERE / f"test_{name}.py" for name in ("kernels", "runtime", "objects")]
    # With pytest's usual capture, a sanitizer's report would die with the process.
    command = [sys.executable, "-m", "pytest", "-qx", "--capture=sys", "-pno:cacheprovider", *files]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    print(result.stdout, result.stderr)
    assert result.returncode == 0
    assert "skipped" not in result.stdout
