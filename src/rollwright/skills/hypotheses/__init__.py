"""From recorded play to candidate edges and their modes, in NumPy."""
