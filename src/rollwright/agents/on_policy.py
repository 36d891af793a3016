"""PPO and A2C."""

from rollwright.agents.named import NamedAgent
from rollwright.learners.a2c import A2CLearner
from rollwright.learners.ppo import PPOLearner, RecurrentPPOLearner


class PPO(NamedAgent):
    """Proximal policy optimisation, with any surrogate `objective`."""

    algorithm = "ppo"
    learner_class = PPOLearner


class RecurrentPPO(NamedAgent):
    """`PPO` with sb3-contrib's defaults: `n_steps=128` and `batch_size=128`."""

    algorithm = "ppo_lstm"
    learner_class = RecurrentPPOLearner


class A2C(NamedAgent):
    """Advantage actor-critic."""

    algorithm = "a2c"
    learner_class = A2CLearner
    default_log_interval = 100
