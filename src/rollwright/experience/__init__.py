"""Transitions, the collector's two halves, and normalisation."""
