"""Paging against a naive model. It is linked with no backend and no FFI."""

import subprocess
from pathlib import Path

from native import CPP, build

CASES = {"commits", "evictions", "found while held", "full", "hits", "out of memory", "slides"}
CASES |= {"hits at checkpoints", "hits past spans", "kept pages"}
CASES |= {
    "loans",
    "waits for a borrower",
    "evicted before the loan",
    "dropped pages",
    "flushed hits",
}


def test_random_histories(tmp_path):
    sources = [Path(__file__).parent / "histories.cc", *CPP.glob("paging/*.cc")]
    flags = ["-O1", "-D_GLIBCXX_ASSERTIONS"]
    program = build(tmp_path / "histories", [*sources, CPP / "support/memory.cc"], *flags)
    done = subprocess.run([program, "5000"], capture_output=True, text=True)
    assert done.returncode == 0, done
    reached = dict(line.split(": ") for line in done.stdout.splitlines())
    assert set(reached) == CASES and min(map(int, reached.values())) > 100, reached
