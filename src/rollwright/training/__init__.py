"""The loop, its two drivers, callbacks, evaluation and logging."""
