"""One file for each algorithm: pure `init`, `act` and `update`."""
