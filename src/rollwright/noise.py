"""What `action_noise=` takes."""

from rollwright.settings.noise import ActionNoise, NormalActionNoise, OrnsteinUhlenbeckActionNoise

__all__ = ["ActionNoise", "NormalActionNoise", "OrnsteinUhlenbeckActionNoise"]
