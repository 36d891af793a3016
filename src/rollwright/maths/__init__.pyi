from .distributions import Categorical, FlatAction, Gaussian, Joint, SquashedGaussian, batched_index
from .layout import Layout
from .projections import Support, cross_entropy
from .randomness import branch
from .returns import (
    explained_variance,
    generalized_advantage,
    linear_decay,
    retrace,
    running_returns,
    standardize,
    td_residuals,
)
from .risk import cvar
from .trees import polyak, replicated, sharded, when, where

__all__ = [
    "Categorical",
    "FlatAction",
    "Gaussian",
    "Joint",
    "Layout",
    "SquashedGaussian",
    "Support",
    "batched_index",
    "branch",
    "cross_entropy",
    "cvar",
    "explained_variance",
    "generalized_advantage",
    "linear_decay",
    "polyak",
    "replicated",
    "retrace",
    "running_returns",
    "sharded",
    "standardize",
    "td_residuals",
    "when",
    "where",
]
