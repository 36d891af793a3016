"""Other packages' collections of tasks."""
