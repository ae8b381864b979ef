"""Tells how to install an extra that is missing."""

from __future__ import annotations

from importlib.util import find_spec


def missing(extra: str, problem: str) -> ImportError:
    # Given the name, pip keeps the kvffi that is installed, wherever that came from.
    return ImportError(
        f'{problem}; run `pip install ".[{extra}]"` in a clone of kvffi, '
        f'or `pip install "kvffi[{extra}]"` without one'
    )


def require(extra: str, feature: str, *modules: str) -> None:
    """Raises `ImportError` unless these are installed. It imports none of them."""
    for module in modules:
        if find_spec(module) is None:
            raise missing(extra, f"{feature} needs {module}")
