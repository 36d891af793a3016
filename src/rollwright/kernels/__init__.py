"""Native CPU code beneath the network layers and the optimiser, and its bindings to JAX.

Each kernel stands in for a function in plain JAX, which remains its definition.
"""

from rollwright.kernels.primitives import plain

__all__ = ["plain"]
