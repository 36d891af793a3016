"""Encoders, recurrent cores and action heads."""

from rollwright.networks.actor_critic import ActorCritic

__all__ = ["ActorCritic"]
