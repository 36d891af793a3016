"""Agents from the files of Stable-Baselines3."""
