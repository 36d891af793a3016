"""The checkpoint format, readers of other formats, and files that are never half-written."""
