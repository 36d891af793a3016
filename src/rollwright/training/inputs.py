"""What a policy needs in order to act, besides its weights: masks, and a wrapper's statistics."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from rollwright.envs.base import EnvBatch, Observed
from rollwright.envs.normalizers import Normalizers, Scaling, Statistics, normalized
from rollwright.envs.values import Array
from rollwright.errors import EnvError, SettingError
from rollwright.maths.layout import Layout, Spaces
from rollwright.training.driver import Driver
from rollwright.training.host.collector import Actor


class Inputs:
    """How the policy's inputs came in its latest training. A checkpoint holds this."""

    def __init__(self, masks: bool | None = None, statistics: Statistics | None = None) -> None:
        self.masks = masks
        """Whether with action masks; None if that is not known, as before the first step."""
        self._statistics = statistics
        self._normalizers: Normalizers | None = None
        self._is_training = False

    @property
    def statistics(self) -> Statistics | None:
        """Those of a wrapper that normalised the observations, at the latest step."""
        if self._is_training and self._normalizers is not None:
            with contextlib.suppress(EnvError):  # a worker has died, and the agent must still save
                latest = self._normalizers.read()
                if all(np.isfinite(each).all() for each in latest.variances.values()):
                    self._statistics = latest
        return self._statistics

    # Training

    def attach(self, envs: EnvBatch) -> None:
        """A new wrapper goes on from the agent's statistics; an agent with none takes its."""
        self.pause()
        if (normalizers := Normalizers.of(envs)) is not None:
            if self._statistics is None:
                self._statistics = None if normalizers.are_new() else normalizers.read()
            elif normalizers.are_new():
                normalizers.write(self._statistics)
        self._normalizers = normalizers

    def require_wrapper(self) -> None:
        """Refuse to train on raw observations, after training on normalised ones."""
        if self.statistics is not None and self._normalizers is None:
            raise SettingError(
                f"This agent was trained under {self.statistics.wrapper}. To train on, give it an "
                "environment in that wrapper: a new one goes on from the agent's statistics."
            )

    def note_steps(self, driver: Driver) -> None:
        """This driver has just taken steps."""
        if not self._is_training:
            self._is_training, self.masks = True, "action_mask" in driver.last_step()[0].extras

    def pause(self) -> None:
        """Keep the statistics that training has left, whatever becomes of the wrapper."""
        self._statistics, self._is_training = self.statistics, False

    # Acting

    def require_masks(self, masks: Any, cure: str) -> None:
        """Refuse to act without the masks that kept illegal actions out of training."""
        if self.masks and masks is None:
            raise SettingError(
                "This agent was trained under action masks, and would choose illegal actions "
                f"without them. Either {cure}, or train with action_masks=False."
            )

    def scaling(self, layout: Layout) -> Scaling | None:
        """What makes raw observations into those of training, if they differ."""
        return None if (statistics := self.statistics) is None else statistics.scaling(layout)

    def seen_as(self, spaces: Spaces, own: Spaces) -> Spaces:
        """The spaces of an environment once it is normalised, which may change their bounds."""
        theirs, ours = (
            [(leaf.label, leaf.shape) for leaf in each.observation.leaves] for each in (spaces, own)
        )
        is_rescaled = self.statistics is not None and theirs == ours
        return spaces._replace(observation=own.observation) if is_rescaled else spaces

    @contextlib.contextmanager
    def acting(self, actor: Actor, envs: EnvBatch) -> Iterator[Actor]:
        """The policy's actor for these environments, whose observations are normalised once."""
        layout, scaling = envs.spaces.observation, None

        def act(observed: Observed, starts: Array) -> tuple[Any, dict[str, Any]]:
            observation, mask = observed
            self.require_masks(mask, "play in an environment that gives action_masks")
            if scaling is not None:
                observation = normalized(layout, scaling, observation)
            return actor(Observed(observation, mask), starts)

        with contextlib.ExitStack() as stack:
            if (statistics := self.statistics) is not None:
                if (normalizers := Normalizers.of(envs)) is None:
                    scaling = statistics.scaling(layout)
                elif normalizers.are_new():
                    stack.enter_context(normalizers.lent(statistics))
            yield act
