"""Options as pure functions, and the levels that they make: environments to learn or play in."""
