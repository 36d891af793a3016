"""What ale-py's own vector tells of its games."""

from typing import Any

import numpy as np

from rollwright.envs.host.base import Info, Stepped


class Arcade:
    """The vector shows its settings only if `make_vec` made it, so its steps are watched too."""

    def __init__(self, vector: Any) -> None:
        given = {} if vector.spec is None else vector.spec.kwargs
        self.clips_rewards = bool(given.get("reward_clipping", True))
        self._plays_on = bool(given.get("life_loss_info") and not given.get("episodic_life"))

    def start(self, infos: Info) -> None:
        """Note a reset."""
        self._lives = np.array(infos["lives"])
        self._has_lost = np.zeros(len(self._lives), bool)

    def follow(self, stepped: Stepped, infos: Info) -> Stepped:
        """The step, given that `life_loss_info` reports a termination and then plays on."""
        assert stepped.raw_reward is not None
        self.clips_rewards &= bool(np.abs(stepped.raw_reward).max() <= 1)
        lives = np.array(infos["lives"])
        played_on = self._has_lost & (lives <= self._lives)
        self._plays_on |= bool(played_on.any())
        self._has_lost = stepped.terminated & (lives > 0) & (lives < self._lives)
        self._lives = lives
        idle = None if stepped.idle is None else stepped.idle & ~played_on
        return stepped._replace(idle=idle, life_lost=self._has_lost & self._plays_on)
