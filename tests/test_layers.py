"""Each layer of docs/architecture.md uses only those above it."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
CPP = {
    "support": set(),
    "kernels": {"support"},
    "attention": {"support", "kernels"},
    "cuda": {"support"},
    "vllm": {"support", "kernels", "attention", "cuda"},
    "cache": {"support", "kernels", "attention"},
    "serve": {"support", "kernels", "attention", "cache"},
}
# What is not listed is the core, which uses none of these.
PYTHON = {
    "stores": set(),
    "ktransformers": set(),
    "transfer": {"stores"},
    "disco": {"stores", "transfer"},
    "llm": {"stores", "transfer", "disco"},
    "cli": {"stores", "transfer", "disco", "ktransformers", "llm"},
}
EXTRAS = {"valkey", "mpi4py", "huggingface_hub", "jinja2", "safetensors", "tokenizers"}


def includes(path):
    return re.findall(r'^#include [<"](.+)[>"]', path.read_text("utf-8"), re.MULTILINE)


def sources(layer):
    return [path for path in (ROOT / "cpp" / layer).rglob("*.*") if path.suffix != ".txt"]


def imports(path, at_once=False):
    """Absolute names. With `at_once`, only those that importing the file itself imports."""
    package, tree = path.relative_to(ROOT / "python").parts[:-1], ast.parse(path.read_bytes())
    for node in tree.body if at_once else ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else ()
            module = node.module.split(".") if node.module else ()
            yield from ([*base, *module, alias.name] for alias in node.names)


def test_every_folder_has_a_place():
    assert {path.name for path in (ROOT / "cpp").iterdir()} == set(CPP)
    assert {path.parent.name for path in ROOT.glob("python/kvffi/*/__init__.py")} == set(PYTHON)


@pytest.mark.parametrize("layer", CPP)
def test_includes(layer):
    for path in sources(layer):
        names = includes(path)
        assert {name.split("/")[0] for name in names} & set(CPP) <= CPP[layer] | {layer}, path
        assert not [name for name in names if re.match("tvm/(?!ffi/)", name)], path


def test_kernels_know_nothing_of_the_ffi():
    waiting, seen = sources("kernels"), set()
    while waiting:
        seen.add(path := waiting.pop())
        assert not [name for name in includes(path) if name.startswith("tvm/")], path
        ours = {ROOT / "cpp" / name for name in includes(path) if name.split("/")[0] in CPP}
        waiting += ours - seen


def test_imports():
    package = ROOT / "python" / "kvffi"
    for path in set(package.rglob("*.py")) - {package / "__init__.py", package / "__main__.py"}:
        layer = path.relative_to(package).parts[0]
        used = {name[1] for name in imports(path) if name[0] == "kvffi" and name[1:]}
        assert used & set(PYTHON) <= PYTHON.get(layer, set()) | {layer}, path
        if layer not in ("disco", "llm"):
            assert not {name[0] for name in imports(path, at_once=True)} & {"tvm", *EXTRAS}, path
