"""Environments that only Python can step: Gymnasium's, and other libraries' vectors of them."""
