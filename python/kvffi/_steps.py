"""Context managers that clean up even when an interrupt hits their `__enter__` or `__exit__`.

Python can raise `KeyboardInterrupt` on entering any function. With `contextlib.contextmanager`, the
generator then stays suspended for as long as the traceback refers to it: through the whole handler,
which would find the step still open.

A `with` statement looks up `__exit__` before it enters, and is the only holder of what it finds. It
lets go on every way out, before any handler runs. So the end of that object closes the generator.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Generator, Iterator
from typing import Any, ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Value = TypeVar("Value")


class _Step(contextlib.ContextDecorator):
    def __init__(self, start: Callable[[], Generator[Any, None, None]]) -> None:
        self._start, self._generator, self._entered = start, start(), False
        self._watch: object = None

    def _recreate_cm(self) -> _Step:
        """As a decorator, each call is a step of its own."""
        return _Step(self._start)

    def __enter__(self) -> Any:
        if self._entered:
            raise RuntimeError("this step has been entered before; begin a new one")
        self._entered = True
        return next(self._generator)

    def _exit(self, kind: object, error: object, traceback: object) -> None:
        if kind is None:
            next(self._generator, None)
        self._generator.close()
        self._watch = None

    class _WatchedExit:
        def __get__(self, step: _Step | None, owner: type[_Step]) -> Callable[..., None]:
            if step is None:
                return owner._exit
            bound, generator = functools.partial(owner._exit, step), step._generator
            if not step._entered:  # a later look, such as a debugger's, must not end the step
                step._watch = weakref.ref(bound, lambda _: _close_if_begun(generator))
            return bound

    __exit__ = _WatchedExit()


def _close_if_begun(generator: Any) -> None:
    if inspect.getgeneratorstate(generator) == inspect.GEN_SUSPENDED:
        generator.close()


def step(
    function: Callable[Arguments, Iterator[Value]],
) -> Callable[Arguments, contextlib.AbstractContextManager[Value]]:
    """As `contextlib.contextmanager`. The generator sees any exception as `GeneratorExit`."""

    @functools.wraps(function)
    def begin(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Any:
        return _Step(functools.partial(function, *args, **kwargs))  # type: ignore[arg-type]

    return begin
