"""Runs the GPU's tests, compute-sanitizer and the benchmarks, and prints a report in Markdown.

The exit status is 1 if anything failed. What cannot run here is listed as such.
"""

from __future__ import annotations

import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

import kvffi

ROOT = Path(__file__).parents[1]
PYTEST = [sys.executable, "-m", "pytest", "-q", "-mgpu", "--tb=short"]
# The tests that start no other program, which the sanitizer would follow.
SANITIZED = ["tests/backends", "tests/cuda/test_kernels.py"]


def steps() -> dict[str, tuple[list[str], str | None]]:
    """Each with its command, and what it needs that is missing."""
    sanitizer = None if shutil.which("compute-sanitizer") else "compute-sanitizer"
    torch = None if importlib.util.find_spec("torch") else "PyTorch"
    options = ["compute-sanitizer", "--error-exitcode=1", "--report-api-errors=no"]
    return {
        "Tests": ([*PYTEST, "tests"], None),
        "memcheck": ([*options, "--tool=memcheck", *PYTEST, *SANITIZED], sanitizer),
        "racecheck": (
            [*options, "--tool=racecheck", *PYTEST, SANITIZED[0], "-k", "storage or split"],
            sanitizer,
        ),
        "The cache": ([sys.executable, "benchmarks/cuda_cache.py", *sys.argv[1:]], None),
        "tvm.contrib.vllm": ([sys.executable, "benchmarks/cuda_vllm.py"], torch),
    }


def main() -> None:
    facts = dict(kvffi._ffi.get("kvffi.build_info")())
    if "cuda:0" not in facts:
        sys.exit(f"There is no GPU to report on (CUDA: {facts['cuda']}).")
    table = [
        f"# kvffi on {facts['cuda:0']}",
        f"\nCUDA {facts['cuda']}\n",
        "| Step | Result |",
        "|---|---|",
    ]
    details, failed = [], False
    for title, (command, missing) in steps().items():
        if missing:
            table.append(f"| {title} | not run: needs {missing} |")
            continue
        print(f"{title}...", file=sys.stderr)
        done = subprocess.run(
            command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        lines = done.stdout.strip().splitlines()
        failed |= done.returncode != 0
        is_test = "pytest" in command
        summary = lines[-1] if is_test and lines else ""  # a crash may print nothing
        table.append(f"| {title} | {'FAILED' if done.returncode else 'passed'} {summary} |")
        if done.returncode or not is_test:
            details += [f"\n## {title}\n", "```", *lines[-80:], "```"]
    print("\n".join(table + details))
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
