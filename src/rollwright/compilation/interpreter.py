"""Two habits of CPython's that slow imports and tracing, and how to do without them for a while."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


def roomy(function: F) -> F:
    """CPython maps and unmaps its stack in 16 kB pieces, and deep calls keep crossing their edges.

    A huge frame makes it map one huge piece, whose other half serves all the calls below.
    """
    function.__code__ = function.__code__.replace(co_stacksize=2**17)
    return function


@roomy
def on_roomy_stack(function: Callable[..., T], /, *arguments: Any) -> T:
    __tracebackhide__ = True
    return function(*arguments)


@contextlib.contextmanager
def uncollected() -> Iterator[None]:
    """Pause the garbage collector, for what makes many objects and little garbage."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


_MANY_OBJECTS = 20_000  # which only a library's first import makes


@roomy
def importing(function: Callable[..., T], /, *arguments: Any) -> T:
    """Call what imports modules. Those stay, so they join the oldest generation without being
    searched for garbage on the way."""
    with uncollected():
        before = gc.get_count()[0]
        result = function(*arguments)
        if gc.get_count()[0] - before > _MANY_OBJECTS and not gc.get_freeze_count():
            gc.freeze()
            gc.unfreeze()
        return result
