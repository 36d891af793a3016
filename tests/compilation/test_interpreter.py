"""Imports and traces pause the garbage collector, and leave it as they found it."""

import gc
import weakref

import pytest

from rollwright.compilation.interpreter import importing, uncollected


def paused(function, *arguments):
    with uncollected():
        return function(*arguments)


@pytest.mark.parametrize("call", [paused, importing])
@pytest.mark.parametrize("is_enabled", [True, False])
def test_the_collector_is_paused_and_then_restored_even_after_an_error(call, is_enabled, request):
    request.addfinalizer(gc.enable)
    (gc.enable if is_enabled else gc.disable)()
    assert call(gc.isenabled) is False
    with pytest.raises(ZeroDivisionError):
        call(divmod, 1, 0)
    assert gc.isenabled() == is_enabled


def test_what_a_user_has_frozen_stays_frozen_through_a_large_import():
    class Cycle:
        pass

    cycle = Cycle()
    cycle.itself, alive = cycle, weakref.ref(cycle)
    gc.freeze()
    del cycle
    importing(lambda: [[] for _ in range(50_000)])
    gc.collect()
    assert alive() is not None
