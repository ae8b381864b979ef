"""Packs gpu_report.py with all that it needs but PyTorch, for a machine that has no network.

There, `python kvffi-gpu.zip` runs it, and takes its arguments. The bundle has the library that is
built here, so that machine's C and C++ libraries must be no older than this one's.
"""

from __future__ import annotations

import argparse
import platform
import shutil
import subprocess
import sys
import tempfile
import zipapp
from importlib import metadata
from pathlib import Path

from kvffi import _ffi

ROOT = Path(__file__).parents[1]
MOST_BYTES = 64 << 20  # so that it is quick to upload to a rented machine
# In the versions that are installed here, and so have been tested.
PACKAGES = ["apache-tvm-ffi", "ml_dtypes", "numpy", "pytest", "pytest-timeout", "transformers"]
MAIN = '''"""Runs the report in a folder, since libraries cannot be loaded from an archive."""
import os, subprocess, sys, tempfile, zipfile

if sys.version_info[:2] != {version}:
    sys.exit("This bundle is for Python %d.%d; make another with --python-version." % {version})
with tempfile.TemporaryDirectory(prefix="kvffi-gpu-") as folder:
    zipfile.ZipFile(os.path.dirname(__file__)).extractall(folder)
    paths = [os.path.join(folder, "site"), os.environ.get("PYTHONPATH")]
    settings = dict(os.environ, PYTHONPATH=os.pathsep.join(filter(None, paths)))
    # Neither the network nor the machine's own pytest plugins are wanted.
    settings.update(HF_HUB_OFFLINE="1", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    settings.update(PYTEST_PLUGINS="pytest_timeout")
    report = os.path.join(folder, "benchmarks", "gpu_report.py")
    sys.exit(subprocess.call([sys.executable, report, *sys.argv[1:]], env=settings))
'''


def gather(folder: Path, version: str) -> None:
    site = folder / "site"
    machine = platform.machine()
    options = ["--quiet", "--no-compile", "--only-binary=:all:", f"--python-version={version}"]
    options += [f"--platform=manylinux_2_{minor}_{machine}" for minor in range(17, 29)]
    options += [f"--platform=manylinux2014_{machine}", f"--target={site}"]
    packages = [f"{name}=={metadata.version(name)}" for name in PACKAGES]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, *packages], check=True)

    unwanted = shutil.ignore_patterns("__pycache__", "*.so")
    shutil.copytree(ROOT / "python" / "kvffi", site / "kvffi", ignore=unwanted)
    (site / "kvffi" / "lib").mkdir(exist_ok=True)
    shutil.copy(_ffi.library_path(), site / "kvffi" / "lib" / "libkvffi.so")
    record = site / f"kvffi-{metadata.version('kvffi')}.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(
        metadata.distribution("kvffi").read_text("METADATA") or "", "utf-8"
    )
    for name in ("benchmarks", "tests"):
        shutil.copytree(ROOT / name, folder / name, ignore=unwanted)
    shutil.copy(ROOT / "pyproject.toml", folder)
    numbers = tuple(map(int, version.split(".")[:2]))
    (folder / "__main__.py").write_text(MAIN.format(version=numbers), "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    own_version = f"{sys.version_info.major}.{sys.version_info.minor}"
    parser.add_argument("--python-version", default=own_version, help="of that machine, as 3.12")
    parser.add_argument("--out", type=Path, default=ROOT / "dist" / "kvffi-gpu.zip")
    args = parser.parse_args()
    if _ffi.get("kvffi.build_info")()["cuda"] == "not built":
        sys.exit("The library has no CUDA kernels; with nvcc on the PATH, set KVFFI_CUDA=ON.")
    args.out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        gather(Path(folder), args.python_version)
        zipapp.create_archive(folder, args.out, compressed=True)
    size = args.out.stat().st_size
    print(f"{args.out} has {size / 2**20:.1f} MiB, and is for Python {args.python_version}.")
    if size >= MOST_BYTES:
        sys.exit(f"That is over the limit of {MOST_BYTES >> 20} MiB.")


if __name__ == "__main__":
    main()
