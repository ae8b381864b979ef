"""A line of surface.txt may gain optional arguments, but never goes or changes its meaning."""

import re

import pytest

from compatibility.surface import PARTS, PINNED, ROOT, lines


def test_the_public_surface_is_the_pinned_one():
    assert lines() == PINNED.read_text().splitlines()


@pytest.mark.parametrize("part", ["python", "registered", "env"])
def test_the_reference_has_every_name(part):
    words = set(re.findall(r"\w+", (ROOT / "docs" / "reference.md").read_text("utf-8")))
    names = [re.match(r"[\w.]+", line)[0] for line in PARTS[part]()]
    last = {name: re.sub(r".*\.(attention_kv_cache_|kv_state_)?", "", name) for name in names}
    assert [name for name in names if last[name] not in words and "__" not in name] == []


def test_the_manual_has_every_flag():
    text = "".join(page.read_text("utf-8") for page in ROOT.glob("docs/*.md"))
    used = set(re.findall(r"--[a-z-]+", "\n".join(PARTS["flag"]())))
    assert used - set(re.findall(r"--[a-z-]+", text)) == set()
