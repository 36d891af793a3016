"""Demonstrations from a person at the keyboard."""
