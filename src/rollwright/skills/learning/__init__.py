"""Training an agent on a level, and trying what it has learned."""
