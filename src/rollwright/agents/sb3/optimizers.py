"""PyTorch's optimiser states as Optax's, so that training goes on as it would have."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from rollwright.storage.checkpoint import Arrays, Checkpoint
from rollwright.storage.optimizers import laid_out_as, portable
from rollwright.storage.trees import by_name, from_named, to_named

_MOMENTS = {"exp_avg": "mu", "exp_avg_sq": "nu", "square_avg": "nu", "momentum_buffer": "trace"}
_FIELD = re.compile(r"(?:optimizers\.)?(?:(?P<owner>\w+)\.)?(?P<field>count|mu|nu|trace)")


def restored(state: Any, networks: Any, saved: Checkpoint, translate: Callable[..., Arrays]) -> Any:
    """A learner's state with the saved moments. `translate` is the way that the weights took."""
    is_dqn, weights = saved.manifest["algorithm"] == "dqn", saved.parts["weights"]
    whole = ("policy.optimizer", "q_net.", "q.") if is_dqn else ("policy.optimizer", "", "")
    owners = {  # SB3's optimiser, and how the names of its parameters start there and here
        None: whole,
        "optimizer": whole,
        "actor": ("actor.optimizer", "actor.", "actor."),
        "critics": ("critic.optimizer", "critic.", "critics."),
        "temperature": ("ent_coef_optimizer", "log_ent_coef", "log_ent_coef"),
    }
    template = portable(state)
    arrays = to_named(template)
    for name in arrays:
        if (found := _FIELD.fullmatch(name)) is None:
            continue
        member, theirs, ours = owners[found["owner"]]
        if not (kept := saved.parts.get(member)):
            continue
        if found["field"] == "count":
            steps = max(count for key, count in kept.items() if key.endswith(".step"))
            arrays[name] = np.array(np.clip(int(steps), 0, 2**31 - 1))
            continue
        names = _parameters(weights, theirs, len(saved.manifest["optimizers"][member]["params"]))
        moments = translate(_by_weight(kept, found["field"], names, weights))
        pieces = (moments[each].ravel() for each in by_name(networks) if each.startswith(ours))
        arrays[name] = np.concatenate(list(pieces))
    return laid_out_as(state, from_named(template, arrays))


def _parameters(weights: Arrays, prefix: str, count: int) -> list[str]:
    """The names of an optimiser's parameters, which it only numbers.

    They are in the order of the weights, less those of an encoder that is another's.
    """
    names = [name for name in weights if name.startswith(prefix)]
    for alias in ("pi_features_extractor.", "vf_features_extractor.", "critic.features_extractor."):
        if len(names) > count:
            names = [name for name in names if not name.startswith(alias)]
    return names


def _by_weight(kept: Arrays, field: str, names: list[str], weights: Arrays) -> Arrays:
    """One moment of every weight. It is zero for those that have had no gradient."""
    moments = {name: np.zeros_like(weight) for name, weight in weights.items()}
    for key, array in kept.items():
        index, _, kind = key.partition(".")
        if _MOMENTS.get(kind) == field:
            name = names[int(index)]
            moments[name] = array.reshape(weights[name].shape)
    return moments
