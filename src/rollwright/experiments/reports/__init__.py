"""Comparisons of runs: from their logs to a page, pictures and tables. None of it needs JAX."""
