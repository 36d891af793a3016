from .distributions import (
    Categorical,
    FlatAction,
    Gaussian,
    Joint,
    OneHot,
    SquashedGaussian,
    batched_index,
)
from .layout import Layout
from .projections import Support, cross_entropy
from .quantiles import lowest, quantile_huber
from .randomness import branch
from .returns import (
    explained_variance,
    generalized_advantage,
    linear_decay,
    mean_of,
    retrace,
    running_returns,
    standardize,
    td_residuals,
)
from .risk import cvar
from .trees import polyak, replicated, sharded, when, where, where_rows
from .trust_region import conjugate_gradient, fisher_product, line_search

__all__ = [
    "Categorical",
    "FlatAction",
    "Gaussian",
    "Joint",
    "Layout",
    "OneHot",
    "SquashedGaussian",
    "Support",
    "batched_index",
    "branch",
    "conjugate_gradient",
    "cross_entropy",
    "cvar",
    "explained_variance",
    "fisher_product",
    "generalized_advantage",
    "line_search",
    "linear_decay",
    "lowest",
    "mean_of",
    "polyak",
    "quantile_huber",
    "replicated",
    "retrace",
    "running_returns",
    "sharded",
    "standardize",
    "td_residuals",
    "when",
    "where",
    "where_rows",
]
