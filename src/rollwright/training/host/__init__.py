"""Training in environments that Python steps."""
