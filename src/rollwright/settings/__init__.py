"""Hyperparameter declarations and their checks. Nothing here imports JAX."""
