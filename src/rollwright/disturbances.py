"""What `RARL(disturbance=)` takes."""

from rollwright.envs.disturbances import Action, Bodies, Disturbance, Force

__all__ = ["Action", "Bodies", "Disturbance", "Force"]
