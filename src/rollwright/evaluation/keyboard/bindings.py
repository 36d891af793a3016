"""Which keys take which action."""

import string
from collections.abc import Mapping, Sequence, Set
from typing import Any

import numpy as np
from gymnasium import spaces

from rollwright.envs import values
from rollwright.errors import SettingError, SpaceError
from rollwright.maths.layout import Layout

IDLE = "none"
_JOYSTICK = {"UP": "up", "DOWN": "down", "LEFT": "left", "RIGHT": "right", "FIRE": "space"}
_AXES = (("left", "right"), ("down", "up"), *zip("asdfghjkl", "qwertyuio", strict=True))
_NUMBERED = string.digits + string.ascii_lowercase


class Bindings:
    """Of the chords whose keys are all down, the longest counts.

    With no chord for `IDLE`, the latest action goes on while no key is down.
    """

    def __init__(self, layout: Layout, chords: Mapping[str, Any]) -> None:
        self._layout = layout
        self.chords = {_keys_of(name): self._checked(name, each) for name, each in chords.items()}
        if not self.keys:
            raise SettingError("keys must bind at least one key to an action.")

    def _checked(self, name: str, action: Any) -> Any:
        def read(leaf: Any, part: Any) -> Any:
            array = values.read_numbers(leaf.label, part, leaf.shape)
            is_whole = not leaf.discrete or (array == np.rint(array)).all()
            if not (is_whole and ((leaf.low <= array) & (array <= leaf.high)).all()):
                raise SpaceError(f"{leaf.label} is {part}, outside {self._layout.space}")
            return array.astype(leaf.stored_dtype if leaf.discrete else np.float32)

        try:
            return self._layout.map(read, action)
        except SpaceError as error:
            raise SettingError(f"For the key {name}, {str(error).rstrip('.')}.") from None

    @property
    def keys(self) -> Set[str]:
        return frozenset().union(*self.chords)

    def action(self, down: Set[str]) -> Any:
        """None if those keys choose nothing."""
        chord = max((each for each in self.chords if each <= down), key=len, default=None)
        return None if chord is None else self.chords[chord]

    def __str__(self) -> str:
        names = {"+".join(sorted(chord)) or "no key": each for chord, each in self.chords.items()}
        return "\n".join(f"  {name:<18}{np.asarray(each).tolist()}" for name, each in names.items())


class _Axes(Bindings):
    """For a Box: a pair of keys takes each element to its bounds."""

    def __init__(self, layout: Layout) -> None:
        (leaf,) = layout.leaves
        self._low, self._high = (
            np.nan_to_num(e, posinf=1, neginf=-1) for e in (leaf.low, leaf.high)
        )
        self._pairs = _AXES[: leaf.size]

    @property
    def keys(self) -> Set[str]:
        return {key for pair in self._pairs for key in pair}

    def action(self, down: Set[str]) -> Any:
        shares = [(1 + (more in down) - (less in down)) / 2 for less, more in self._pairs]
        return np.float32(
            self._low + np.reshape(shares, self._low.shape) * (self._high - self._low)
        )

    def __str__(self) -> str:
        pairs = enumerate(", ".join(pair) for pair in self._pairs)
        return "\n".join(f"  {keys:<18}element {index}, lowest or highest" for index, keys in pairs)


def _keys_of(chord: Any) -> frozenset[str]:
    return frozenset(key.strip() for key in str(chord).lower().split("+")) - {IDLE}


def bindings_for(layout: Layout, chords: Any, meanings: Sequence[str] | None) -> Bindings:
    """Those given; or a joystick's, if the actions have its names; or numbers and arrows."""
    space = layout.space
    if chords:
        if not isinstance(chords, Mapping):
            raise SettingError('keys must map keys to actions, as in "{left: 0, up+space: 3}".')
        return Bindings(layout, chords)
    if isinstance(space, spaces.Box) and layout.continuous_size <= len(_AXES):
        return _Axes(layout)
    if not isinstance(space, spaces.Discrete) or int(space.n) > len(_NUMBERED):
        raise SettingError(
            f"There are no usual keys for {space}. Give them, as in {{left: ACTION}}."
        )
    actions = range(int(space.start), int(space.start) + int(space.n))
    named = dict(zip(map(_chord_of, meanings or ()), actions, strict=False))
    if len(named) == len(actions):
        return Bindings(layout, named)
    arrows = {"left": actions[0], "right": actions[-1]} if len(actions) <= 3 else {}
    idle = {IDLE: actions[1]} if len(actions) == 3 else {}
    return Bindings(layout, dict(zip(_NUMBERED, actions, strict=False)) | arrows | idle)


def _chord_of(meaning: str) -> str:
    return "+".join(key for word, key in _JOYSTICK.items() if word in meaning) or IDLE
