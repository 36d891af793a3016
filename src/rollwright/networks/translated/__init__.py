"""Encoders that were written in PyTorch: their graphs as data, and what runs those in JAX."""
