"""Layers, encoders, recurrent cores and heads, and the networks of the shipped learners."""

from rollwright.maths.trees import Untrained
from rollwright.networks.action_scale import ActionScale
from rollwright.networks.actor_critic import ActorCritic
from rollwright.networks.actors import SearchActor, StochasticActor
from rollwright.networks.builder import NetworkBuilder
from rollwright.networks.continuous import (
    ActorAndCritics,
    Critics,
    DeterministicActor,
    SquashedGaussianActor,
)
from rollwright.networks.discrete import CategoricalActor, DiscreteActorAndCritics
from rollwright.networks.encoders import build_encoder
from rollwright.networks.heads import ActionHead, StateDependentNoise
from rollwright.networks.layers import MLP, Dense, HiddenLayers, Initializer
from rollwright.networks.memory import History, Recalled, RecurrentEncoder
from rollwright.networks.normalization import (
    BatchNorm,
    BatchRenorm,
    Dropout,
    LayerNorm,
    refuse_training_mode,
    with_batch_statistics,
    with_dropout,
)
from rollwright.networks.q_networks import PolicyAndQ, PolicyAndQOutputs, QNetwork, QNetworks
from rollwright.networks.recurrent import RecurrentCore

__all__ = [
    "MLP",
    "ActionHead",
    "ActionScale",
    "ActorAndCritics",
    "ActorCritic",
    "BatchNorm",
    "BatchRenorm",
    "CategoricalActor",
    "Critics",
    "Dense",
    "DeterministicActor",
    "DiscreteActorAndCritics",
    "Dropout",
    "HiddenLayers",
    "History",
    "Initializer",
    "LayerNorm",
    "NetworkBuilder",
    "PolicyAndQ",
    "PolicyAndQOutputs",
    "QNetwork",
    "QNetworks",
    "Recalled",
    "RecurrentCore",
    "RecurrentEncoder",
    "SearchActor",
    "SquashedGaussianActor",
    "StateDependentNoise",
    "StochasticActor",
    "Untrained",
    "build_encoder",
    "refuse_training_mode",
    "with_batch_statistics",
    "with_dropout",
]
