"""Refusing a rollout or a batch that cannot fit in memory, before it is allocated."""

from rollwright.errors import SettingError
from rollwright.learners.base import ReplayLearner
from rollwright.replay.room import available
from rollwright.training.engine import Engine

_SURE_TO_FIT = 2**24  # bytes


def require_room(engine: Engine) -> None:
    """Only the transitions are counted, so whatever is refused could never have run."""
    learner, (observation, action) = engine.learner, engine.spaces
    leaves = (*observation.leaves, *observation.leaves, *action.leaves)
    row = sum(leaf.size * leaf.stored_dtype.itemsize for leaf in leaves) + 6
    rollout = learner.rollout_length * engine.attached.envs.n_envs
    needs = {"n_steps × n_envs": rollout}
    if isinstance(learner, ReplayLearner):
        needs = {
            "train_freq × n_envs": rollout,
            "batch_size × n_steps": learner.batch_size * learner.n_steps,
        }
    for name, rows in needs.items():
        if rows * row > _SURE_TO_FIT and rows * row > (free := available(engine.device)):
            raise SettingError(
                f"{name} is {rows:,} transitions, which need {rows * row // 10**6:,} MB, but "
                f"{free // 10**6:,} MB of memory is available."
            )
