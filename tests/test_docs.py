"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest

import kvffi.cli
from kvffi.llm import compiled
from kvffi.llm.checkpoint import Checkpoint
from llm.fixtures import compile_folder, tiny_folder  # noqa: F401

ROOT = Path(__file__).parent.parent
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
# The shards and stages of the pages that expect a compiled model in the working folder.
MODELS = {"function-table.md": (1, 1), "distributed.md": (2, 2)}


def blocks(name, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[name].read_text("utf-8"), re.DOTALL)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def programs(name, needs_torch):
    return [code for code in blocks(name, "python") if ("transformers" in code) == needs_torch]


@pytest.mark.parametrize("name", [name for name in PAGES if programs(name, True)])
def test_a_pages_python_for_torch_is_a_program(name):
    pytest.importorskip("torch", reason="needs PyTorch; `make test-torch` installs it")
    exec("\n".join(programs(name, True)), {})


@pytest.mark.parametrize("name", [name for name in PAGES if programs(name, False)])
def test_a_pages_python_is_a_program(name, tmp_path, monkeypatch, tiny_folder):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    if name in MODELS:
        checkpoint = Checkpoint(tiny_folder)
        Path("model.so").symlink_to(compiled.library(checkpoint.config, *MODELS[name]))
        Path("weights").symlink_to(compiled.weights(checkpoint, MODELS[name][0]))
    exec("\n".join(programs(name, False)), {})


def test_commands_parse():
    text = "".join(block for name in PAGES for block in blocks(name, "(?:sh|console)"))
    commands = re.findall(r"^(?:\$ )?kvffi ([^&\n]*)", text.replace("\\\n", ""), re.MULTILINE)
    assert len(commands) > 10
    for command in commands:
        assert kvffi.cli._parser().parse_args(shlex.split(command, comments=True)).run


@pytest.mark.parametrize("page", PAGES.values(), ids=PAGES)
def test_links(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8")):
        target = page.parent / (path or page.name)
        assert target.exists() and (not anchor or anchor in anchors(target)), (path, anchor)
