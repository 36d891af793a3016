"""Pure array functions: returns, distributions, trust regions, running moments."""
