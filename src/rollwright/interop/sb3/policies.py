"""SB3's policy classes, for scripts that name a policy by its class, or load one through it."""

from typing import Any

from rollwright.agents.algorithms import load
from rollwright.agents.policy_view import PolicyView
from rollwright.storage.checkpoint import Target


class BasePolicy:
    """A subclass stands for the policy of its name."""

    @classmethod
    def load(cls, path: Target, **settings: Any) -> PolicyView:
        """Open what `model.policy.save` wrote, or take the policy of a checkpoint."""
        return load(path, with_replay=False, **settings).policy


class MlpPolicy(BasePolicy):
    """For vectors."""


class CnnPolicy(BasePolicy):
    """For images."""


class MultiInputPolicy(BasePolicy):
    """For Dict observations."""


class MlpLstmPolicy(BasePolicy):
    """`MlpPolicy` with a memory."""


class CnnLstmPolicy(BasePolicy):
    """`CnnPolicy` with a memory."""


class MultiInputLstmPolicy(BasePolicy):
    """`MultiInputPolicy` with a memory."""


class LinearPolicy(BasePolicy):
    """For ARS."""


ARSLinearPolicy = LinearPolicy
ARSPolicy = CrossQPolicy = QRDQNPolicy = TQCPolicy = MlpPolicy
ActorCriticPolicy = MaskableActorCriticPolicy = DQNPolicy = SACPolicy = TD3Policy = MlpPolicy
ActorCriticCnnPolicy = MaskableActorCriticCnnPolicy = CnnPolicy
MultiInputActorCriticPolicy = MaskableMultiInputActorCriticPolicy = MultiInputPolicy
RecurrentActorCriticPolicy = MlpLstmPolicy
