"""Pictures of what an agent does. Matplotlib is slow to import, so it loads on first use."""
