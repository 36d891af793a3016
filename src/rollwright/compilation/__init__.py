"""Compiled programs, shared by what they compute."""
