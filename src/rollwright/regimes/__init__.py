"""Several players or many tasks, on the same learners, collector and loop."""
