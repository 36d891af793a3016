"""Opening the agents that Stable-Baselines3 saved."""
