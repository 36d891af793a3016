"""PPO and A2C."""

from rollwright.agents.named import NamedAgent
from rollwright.learners.a2c import A2CLearner
from rollwright.learners.ppo import PPOLearner, RecurrentPPOLearner


class PPO(NamedAgent):
    """Proximal policy optimisation (Schulman et al. 2017), with any surrogate `objective`.

    It takes any space, and action masks. A policy such as `MlpLstmPolicy` gives it a memory.
    """

    algorithm = "ppo"
    _learner_class = PPOLearner


class RecurrentPPO(NamedAgent):
    """`PPO` for recurrent policies, with sb3-contrib's defaults."""

    algorithm = "ppo_lstm"
    _learner_class = RecurrentPPOLearner


class A2C(NamedAgent):
    """Advantage actor-critic (Mnih et al. 2016), for the spaces and policies that `PPO` takes."""

    algorithm = "a2c"
    _learner_class = A2CLearner
    _updates_a_row = 100
