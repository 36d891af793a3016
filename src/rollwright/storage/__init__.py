"""The checkpoint format, and files that are never left half-written."""
