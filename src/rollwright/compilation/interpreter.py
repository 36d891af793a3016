"""Two habits of CPython's that slow imports and tracing, and how to do without them for a while."""

import gc
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


def on_roomy_stack(function: Callable[..., T], /, *arguments: Any) -> T:
    """CPython maps and unmaps its stack in 16 kB pieces, and deep calls keep crossing their edges.

    A huge frame makes it map one huge piece, whose other half serves all the calls below.
    """
    __tracebackhide__ = True
    return function(*arguments)


on_roomy_stack.__code__ = on_roomy_stack.__code__.replace(co_stacksize=2**17)


def uncollected(function: Callable[..., T], /, *arguments: Any) -> T:
    """Call what makes many objects and little garbage, with the garbage collector paused."""
    __tracebackhide__ = True
    if not gc.isenabled():
        return on_roomy_stack(function, *arguments)
    gc.disable()
    try:
        return on_roomy_stack(function, *arguments)
    finally:
        gc.enable()


_MANY_OBJECTS = 20_000  # which only a library's first import makes


def importing(function: Callable[..., T], /, *arguments: Any) -> T:
    """`uncollected`, for what imports modules. Those stay, so they join the oldest generation
    without being searched for garbage on the way."""

    def imported() -> T:
        before = gc.get_count()[0]
        result = function(*arguments)
        if gc.get_count()[0] - before > _MANY_OBJECTS and not gc.get_freeze_count():
            gc.freeze()
            gc.unfreeze()
        return result

    return uncollected(imported)
