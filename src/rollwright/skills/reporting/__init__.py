"""A chain's report."""
