"""The logger, and the sinks that it writes to."""
