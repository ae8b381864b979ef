"""What the benchmarks of the bundled model share: models, a text, and a timed answer."""

from __future__ import annotations

from collections.abc import Sequence
from pydoc_data.topics import topics
from typing import Any

from kvffi.llm.decoding.generation import Report, generate
from kvffi.llm.model import Model

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MEDIUM = "HuggingFaceTB/SmolLM2-360M-Instruct"
SMALL_SHAPE = {"num_layers": 30, "num_qo_heads": 9, "num_kv_heads": 3, "head_dim": 64}


def language_reference(*more_topics: str) -> str:
    """Some of the one that comes with Python, with a line for each paragraph."""
    names = "objects", "execmodel", "types", *more_topics
    paragraphs = "\n\n".join(topics[name] for name in names).split("\n\n")
    return "\n\n".join(" ".join(part.split()) for part in paragraphs)


def prose(model: Model, count: int) -> list[int]:
    """Tokens of that text."""
    tokens = model.chat.encode(language_reference())
    if len(tokens) < count:
        raise SystemExit(f"this Python's reference has only {len(tokens)} tokens")
    return tokens[:count]


def document(model: Model, count: int) -> str:
    """About `count` tokens of that text."""
    return "".join(model.chat.stream(prose(model, count)))


def answer(
    model: Model, prompt: Sequence[int], count: int, **options: Any
) -> tuple[list[int], Report]:
    """A greedy answer, and its timings."""
    report = Report()
    return list(generate(model, prompt, count, report=report, **options)), report


def decode_rate(report: Report) -> float:
    """Tokens a second, after the first."""
    return report.decoded_tokens / report.decode_seconds


def require(condition: bool, problem: str) -> None:
    """A benchmark with a wrong output has no figure."""
    if not condition:
        raise SystemExit(f"wrong output: {problem}")
