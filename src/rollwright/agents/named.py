"""Agents that are constructed as in SB3: from a policy's name, an environment and keywords."""

import inspect
from typing import Any, ClassVar

from rollwright.agents.agent import Agent
from rollwright.agents.loading import split_settings
from rollwright.learners.learner import Learner
from rollwright.settings.agent import AgentSettings


class NamedAgent(Agent):
    """An agent whose learner is built from its keywords."""

    learner_class: ClassVar[type[Learner]]

    def __init__(self, policy: str, env: Any, **settings: Any) -> None:
        for_learner, for_agent = split_settings(self.learner_class, {"policy": policy, **settings})
        super().__init__(self.learner_class(**for_learner), env, **for_agent)

    def __init_subclass__(cls) -> None:
        """Show the declared settings in `help` and in editors' hints."""
        if "__init__" not in vars(cls):
            kind = inspect.Parameter
            defaults = cls.learner_class.defaults() | AgentSettings.defaults()
            del defaults["policy"]
            cls.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
                [kind(name, kind.POSITIONAL_OR_KEYWORD) for name in ("policy", "env")]
                + [kind(name, kind.KEYWORD_ONLY, default=value) for name, value in defaults.items()]
            )
