"""The rest of HyPE's training loop, as parts for any agent."""
