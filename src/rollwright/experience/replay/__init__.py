"""One store of transitions, and the parts that decide what it keeps and how it is sampled."""
