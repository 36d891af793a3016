"""Pure array functions: returns, distributions, projections, risk, pytrees and random keys."""

import lazy_loader

# Workers import `maths.layout`, and must not import JAX with it.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
