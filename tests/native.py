"""Builds the tests' own C++."""

import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

CPP = Path(__file__).parents[1] / "cpp"
CCACHE = ["ccache"] if shutil.which("ccache") else []


def build(target, sources, *flags):
    def compile_one(source):
        result = target.parent / f"{source.stem}.o"
        options = ["-std=c++20", "-Wall", "-Werror", f"-I{CPP}", *flags]
        subprocess.run([*CCACHE, "g++", *options, "-c", source, "-o", result], check=True)
        return result

    with ThreadPoolExecutor(2) as pool:
        subprocess.run(["g++", *flags, *pool.map(compile_one, sources), "-o", target], check=True)
    return target
