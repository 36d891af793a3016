"""PyTorch features extractors: SB3's classes for writing one, and its translation to JAX."""
