"""The log, and the sinks that it goes to."""
