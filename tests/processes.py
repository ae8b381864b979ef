"""Other Python processes, which can import the tests' helpers."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path


def child_environment(**variables):
    path = [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, path))} | variables


@contextlib.contextmanager
def python(*arguments):
    """Another process, which is killed at the end of the block."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, env=child_environment(), **pipes) as child:
        try:
            yield child
        finally:
            child.kill()
