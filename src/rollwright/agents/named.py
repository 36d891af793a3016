"""Agents that are constructed as in SB3: from a policy's name, an environment and keywords."""

from collections.abc import Sequence
from typing import Any, ClassVar

from rollwright.agents.agent import Agent
from rollwright.agents.loading import split_settings
from rollwright.learners.learner import Learner
from rollwright.settings.declaration import Settings
from rollwright.settings.refusals import refuse_unknown


class NamedAgent(Agent):
    """An agent whose learner is built from its keywords."""

    _learner_class: ClassVar[type[Learner]]

    def __init__(self, policy: str, env: Any, **settings: Any) -> None:
        refuse_unknown(type(self).__name__, settings, self._groups())
        learner, for_agent = self._learner_from({"policy": policy, **settings})
        super().__init__(learner, env, **for_agent)

    @classmethod
    def _groups(cls) -> Sequence[type[Settings]]:
        return [cls._learner_class, *super()._groups()]

    @classmethod
    def _learner_from(cls, settings: dict[str, Any]) -> tuple[Learner, dict[str, Any]]:
        """The learner, and the keywords that are left for the agent."""
        for_learner, for_agent = split_settings(cls._learner_class, settings)
        return cls._learner_class(**for_learner), for_agent
