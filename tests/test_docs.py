"""The manual's examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
# The pages whose Python blocks make up a whole program.
PROGRAMS = ["README.md", *(f"docs/{n}.md" for n in ("cache", "drop-in", "retrieval", "snapshots"))]


@pytest.mark.parametrize("page", PROGRAMS)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {})


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name
)
def test_links(page):
    targets = re.findall(r"\]\((?!https?:)([\w./-]+)[)#]", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
