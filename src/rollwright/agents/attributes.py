"""An agent's settings as its attributes. An assignment or override takes effect, or is refused."""

import dataclasses
import difflib
import functools
from collections.abc import Callable
from typing import Any

from rollwright.agents import saving, sb3_attributes
from rollwright.agents.keywords import refuse_unread
from rollwright.errors import SettingError
from rollwright.settings.declaration import Settings
from rollwright.settings.hyperparameters import is_adjustable
from rollwright.training.concurrency import Turns
from rollwright.training.engine import Engine

_ADJUSTABLE = ("verbose", "tensorboard_log", "stats_window_size")
_OF_POLICY = ("q_net", "actor", "critic")  # SB3's agents have these of their policies'


class SettingsAsAttributes:
    """The base of `Agent`."""

    _engine: Engine
    _turns: Turns
    _unknown: frozenset[str] = frozenset()
    """Settings that SB3's file held only as pickles. They have stand-ins, which never train."""

    def _settings(self) -> list[Settings]:
        """None until there is an engine."""
        engine = vars(self).get("_engine")
        return [] if engine is None else [engine.learner, engine.settings]

    def _group_with(self, name: str) -> Settings | None:
        for group in [] if name.startswith("_") else self._settings():
            kind: type = type(group)
            if name in _names_of(kind):
                return group
        return None

    def __getattr__(self, name: str) -> Any:
        if name in self._unknown:
            raise AttributeError(f"SB3's file held {name} only as a pickle.")
        if (group := self._group_with(name)) is not None:
            value = getattr(group, name)
            is_group = name == "policy_kwargs" and isinstance(value, Settings)
            return value.changed() if is_group else value
        if name in _OF_POLICY:
            return getattr(self.policy, name)
        if name == "lr_schedule":
            return _as_function(self.learning_rate)
        raise AttributeError(sb3_attributes.of_agent(type(self).__name__, name, dir(self)))

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "policy" or (group := self._group_with(name)) is None:
            if "_engine" in vars(self) and name not in vars(self):
                self._refuse_unread_assignment(name, value)
            super().__setattr__(name, value)
            return
        engine = self._engine
        if group is engine.settings and name in _ADJUSTABLE:
            engine.settings = engine.settings.replace(**{name: value})
        elif group is engine.settings and name == "freeze_normalization":
            with self._turns.taken():
                engine.settings = engine.settings.replace(freeze_normalization=value)
                engine.use(engine.learner)
        elif group is engine.settings and name == "seed":
            self.set_random_seed(value)
        elif group is engine.learner and (is_adjustable(group, name) or name == "replay"):
            with self._turns.taken():
                engine.adjust(engine.learner.adjusted(name, value))
                self._unknown -= {name}
        else:
            raise SettingError(
                f"{name} is fixed when the agent is made. Pass it to load() instead."
            )

    def _refuse_unread_assignment(self, name: str, value: Any) -> None:
        """A subclass may keep any data of its own, but on ours some names are sure mistakes."""
        who, member = type(self).__name__, getattr(type(self), name, None)
        if isinstance(member, property):
            if member.fset is None:
                advice = sb3_attributes.READ_ONLY.get(name, "")
                raise SettingError(f"{who}.{name} cannot be assigned. {advice}".rstrip())
        elif callable(value) or saving.is_shipped(type(self)):
            self._engine.learner.refuse_lacking(name)
            refuse_unread(who, name, type(self._engine.learner))
            advice = (sb3_attributes.OF_AGENT | sb3_attributes.READ_ONLY).get(name, "")
            settings = [each for group in self._settings() for each in group.defaults()]
            for meant in difflib.get_close_matches(name, settings * (name[0] != "_"), 1, 0.9):
                advice = f"Did you mean {meant}?"
            if advice:
                raise SettingError(f"Assigning {who}.{name} would change nothing. {advice}")

    def _refuse_unread_overrides(self) -> None:
        """It is easy to subclass `rw.SAC`, and write there what belongs in `rw.learners.SAC`."""
        kind, who = type(self), type(self).__name__
        baseline = next(filter(saving.is_shipped, type(self._engine.learner).__mro__))
        shipped = next(filter(saving.is_shipped, kind.__mro__))
        passes_nothing_on = saving.is_shipped(kind.__init__)
        for name in saving.own_members(kind):
            if self._group_with(name) is None:
                refuse_unread(who, name, baseline)
            elif passes_nothing_on and (name == "policy" or not hasattr(shipped, name)):
                raise SettingError(f"{who}.{name} only hides a setting. Pass it as {name}=.")

    def __dir__(self) -> list[str]:
        settings = {name for group in self._settings() for name in group.values()}
        return sorted(settings.union(super().__dir__()) - self._unknown)


@functools.lru_cache(maxsize=256)  # a callback may read a setting at every step
def _names_of(kind: type) -> frozenset[str]:
    return frozenset(field.name for field in dataclasses.fields(kind))


def _as_function(value: Any) -> Callable[[float], float]:
    return value if callable(value) else lambda progress_remaining: value
