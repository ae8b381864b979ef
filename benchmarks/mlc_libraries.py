"""What the benchmarks of MLC-LLM share: a text, and compiled models."""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any


def parser(description: str | None) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description)
    result.add_argument("models", nargs="+", type=Path, help="folders that MLC-LLM converted")
    result.add_argument(
        "--libraries",
        type=Path,
        default=Path("build/mlc"),
        help="where compiled models are kept; empty it after changing the kernels",
    )
    return result


def config(model: Path) -> Any:
    return json.loads((model / "mlc-chat-config.json").read_text("utf-8"))


def prose(model: Path, count: int) -> list[int]:
    """Tokens of the language reference that comes with Python."""
    import tokenizers

    text = " ".join(" ".join(topics[name] for name in ("objects", "execmodel", "types")).split())
    tokens = tokenizers.Tokenizer.from_file(str(model / "tokenizer.json")).encode(text).ids
    if len(tokens) < count:
        raise SystemExit(f"this Python's reference has only {len(tokens)} tokens")
    return tokens[:count]


def environment(with_kvffi: bool) -> dict[str, str]:
    return os.environ | {"KVFFI_INSTALL": str(int(with_kvffi))}


def library(model: Path, with_kvffi: bool, folder: Path) -> Path:
    """The model as MLC-LLM compiles it for this CPU."""
    path = folder / f"{model.resolve().name}-{'kvffi' if with_kvffi else 'stock'}.so"
    if importlib.util.find_spec("mlc_llm") is None:
        raise SystemExit("this benchmark needs MLC-LLM, which is not installed")
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        command = [sys.executable, "-m", "mlc_llm", "compile", model, "--device", "cpu", "-o", path]
        subprocess.run(command, env=environment(with_kvffi), check=True)
    return path
