"""Transitions in bulk: from users' hands, files, datasets and other replays, checked and tidied."""

import contextlib
import os
import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from rollwright.compilation.sharing import Shared
from rollwright.envs import values
from rollwright.envs.precision import is_low_bits, narrowed, needs_low_bits
from rollwright.envs.values import Array
from rollwright.errors import EnvError, SpaceError
from rollwright.maths.layout import Layout, Spaces
from rollwright.replay import files, minari
from rollwright.replay.store import Contents, Store
from rollwright.storage import zips
from rollwright.transition import Transition

_FIELDS = {
    "observations": (),
    "actions": (),
    "rewards": (),
    "next_observations": (),
    "terminations": ("terminals",),  # as D4RL calls them
    "truncations": ("timeouts",),
}
_TOLERANCE = 1e-5  # of an action's range; rounding may leave one just outside
_BLOCK_BYTES = 2**24  # moved at once


class Stretch(NamedTuple):
    """Rows to offer as one environment's, by leaf."""

    rows: Transition
    follows: Array
    """Whether each is the successor of the row before it."""

    def keeping(self, required: Collection[str], optional: Collection[str] = ()) -> "Stretch":
        """With only these extras."""
        extras = self.rows.extras
        for name in required:
            if name not in extras and not is_low_bits(name):
                raise SpaceError(
                    f"The replay's rows have the extra {name!r}, which the data lacks."
                )
        wanted = {*required, *optional, *filter(is_low_bits, extras)}
        kept = {name: array for name, array in extras.items() if name in wanted}
        return self._replace(rows=self.rows._replace(extras=kept))

    def with_blank_memory(self, size: int) -> "Stretch":
        """For a policy with a memory, which did not take these steps."""
        blank = np.broadcast_to(np.float32(0), (len(self.follows), size))
        return self._replace(rows=self.rows._replace(extras={**self.rows.extras, "memory": blank}))


def block_size(store: Store) -> int:
    """How many rows go into or out of a store at once."""
    row = sum(2 * leaf.size * 4 for leaf in store.spaces.observation.leaves)
    return min(max(_BLOCK_BYTES // row, 1), 4096, store.capacity)


class StoredRows(NamedTuple):
    """The rows of a store, to be read as NumPy arrays, a block at a time."""

    store: Store
    contents: Contents | None

    def oldest_first(self) -> Iterator[Transition]:
        """From the slot whose turn is next."""
        return self._read(self._slots())

    def by_episode(self) -> Iterator[Stretch]:
        """By episode, and then by step."""
        slots = self._slots()
        if self.contents is None or not len(slots):
            return
        episode, step, _ = np.array(self.contents.places)[slots].T
        age = episode - np.int32(self.contents.episodes)  # right even once the numbers wrap round
        order = np.lexsort((step, age))
        follows = np.r_[False, (np.diff(age[order]) == 0) & (np.diff(step[order]) == 1)]
        for rows in self._read(slots[order]):
            count = len(rows.reward)
            yield Stretch(rows.by_leaf(self.store.spaces), follows[:count])
            follows = follows[count:]

    def _slots(self) -> Array:
        if self.contents is None:
            return np.arange(0)
        return np.roll(np.arange(int(self.contents.size)), -int(self.contents.position))

    def _read(self, slots: Array) -> Iterator[Transition]:
        size = block_size(self.store)
        for start in range(0, len(slots), size):
            chosen = slots[start : start + size]
            padded = np.resize(chosen, size).astype(np.int32)  # so that it compiles once
            rows = Shared(Store.read)(self.store, self.contents, padded)
            yield jax.tree.map(itemgetter(slice(len(chosen))), jax.tree.map(np.array, rows))


def read_step(spaces: Spaces, step: Transition) -> Transition:
    """One transition, or one of each environment, as a rollout of one step."""
    with _naming("observation"):
        leaf = spaces.observation.leaves[0]
        shape = np.shape(values.read_any(leaf.label, leaf.pick(step.observation)))
    batch = shape[:1] if len(shape) == len(leaf.shape) + 1 else ()
    if batch and not np.ndim(step.truncated):
        step = step._replace(truncated=np.full(batch, step.truncated))  # type: ignore[arg-type]
    step = _checked(spaces, step, batch, Transition._fields)
    step = narrowed(spaces.observation, step, keep_low_bits=False)
    return jax.tree.map(lambda array: array[None], step)


def read_dataset(spaces: Spaces, data: Any) -> Stretch:
    """The result of `rw.collect`, or a dictionary of its fields, in the order that it happened."""
    if hasattr(data, "episode_starts"):
        data = vars(data)
    if not isinstance(data, Mapping):
        raise SpaceError(f"Expected transitions, such as rw.collect gives, but got {data!r:.60}.")
    names = [_name_in(data, field) for field in _FIELDS]
    with _naming(names[2]):
        count = len(np.atleast_1d(values.read_any("it", data[names[2]])))
    if not count:
        raise SpaceError(f"There are no transitions: {names[2]} is empty.")
    given = Transition._make((*(data[name] for name in names), data.get("extras", {})))
    rows = _checked(spaces, given, (count,), (*names, "extras"))
    is_fine = any(
        leaf.is_wide and needs_low_bits(array.mean(0), (array - array[0]).std(0))
        for leaf, array in spaces.observation.pairs(rows.observation)
    )
    rows = narrowed(spaces.observation, rows, keep_low_bits=is_fine).by_leaf(spaces)
    follows = np.arange(count) > 0
    for now, after in zip(rows.observation, rows.next_observation, strict=True):
        follows[1:] &= (now[1:] == after[:-1]).reshape(count - 1, now[0].size).all(-1)
    if "episode_starts" in data:
        with _naming("episode_starts"):
            follows &= ~_flags(data["episode_starts"], (count,))
    return Stretch(rows, follows)


def _name_in(data: Mapping[str, Any], field: str) -> str:
    for name in (field, *_FIELDS[field]):
        if name in data:
            return name
    raise SpaceError(f"The data lacks {field!r}. It has: {', '.join(map(str, data)) or 'nothing'}.")


def _checked(
    spaces: Spaces, given: Transition, batch: tuple[int, ...], names: tuple[str, ...]
) -> Transition:
    """The fields as tidy arrays with one leading axis."""
    readers: tuple[Callable[[Any], Any], ...] = (
        lambda value: _observations(spaces.observation, value, batch),
        lambda value: _actions(spaces.action, value, batch),
        lambda value: _finite("the reward", value, (), batch),
        lambda value: _observations(spaces.observation, value, batch),
        lambda value: _flags(value, batch),
        lambda value: _flags(value, batch),
        lambda value: _extras(spaces.action, value, batch),
    )
    fields = []
    for name, read, value in zip(names, readers, given, strict=True):
        with _naming(name):
            fields.append(read(value))
    return Transition._make(fields)


@contextlib.contextmanager
def _naming(field: str) -> Iterator[None]:
    try:
        yield
    except EnvError as error:
        raise SpaceError(f"In {field}, row {error.env}: {error.problem}.") from None
    except SpaceError as error:
        raise SpaceError(f"In {field}: {str(error).rstrip('.')}.") from None


def _rows(label: str, value: Any, shape: tuple[int, ...], batch: tuple[int, ...]) -> Any:
    if batch and isinstance(value, list | tuple) and not np.isscalar(next(iter(value), 0)):
        for row, each in enumerate(value):
            try:
                values.read_numbers(label, each, shape)
            except SpaceError as error:
                raise EnvError(str(error), row) from None
    return values.read_numbers(label, value, batch + shape, batch).reshape(-1, *shape)


def _finite(label: str, value: Any, shape: tuple[int, ...], batch: tuple[int, ...]) -> Any:
    with np.errstate(over="ignore"):
        array = _rows(label, value, shape, batch).astype(np.float32)
    values.check_finite(label, array)
    return array


def _observations(layout: Layout, value: Any, batch: tuple[int, ...]) -> Any:
    rows = layout.map(lambda leaf, part: _rows(leaf.label, part, leaf.shape, batch), value)
    rows = values.read_observation(layout, rows, batch or (1,))
    values.check_observation(layout, rows)
    return rows


def _actions(layout: Layout, value: Any, batch: tuple[int, ...]) -> Any:
    arrays = []
    for leaf, part in layout.pairs(value):
        array = _finite(leaf.label, part, leaf.shape, batch)
        slack = 0 if leaf.discrete else _TOLERANCE * (leaf.high.astype(float) - leaf.low)
        wrong = (array < leaf.low - slack) | (array > leaf.high + slack)
        if leaf.discrete:
            wrong |= array != np.rint(array)
        if wrong.any():
            row = int(np.argwhere(wrong)[0, 0])
            raise EnvError(f"{leaf.label} is {array[row]}, outside {layout.space}", row)
        arrays.append(array.astype(np.int32) if leaf.discrete else array)
    return layout.join(arrays)


def _flags(value: Any, batch: tuple[int, ...]) -> Any:
    array = _rows("the flag", value, (), batch)
    if (wrong := (array != 0) & (array != 1)).any():
        raise EnvError(f"the flag is {array[wrong][0]}, not true or false", int(wrong.argmax()))
    return array.astype(bool)


def _extras(actions: Layout, value: Any, batch: tuple[int, ...]) -> dict[str, Any]:
    if not (isinstance(value, Mapping) and all(isinstance(name, str) for name in value)):
        raise SpaceError("expected arrays by name, which an .npz calls extras/NAME")
    extras = {name: _extra(name, each, batch) for name, each in value.items()}
    for name in extras.keys() & {"action_mask", "next_action_mask"} if actions.options else ():
        masks = values.read_mask(actions, extras[name], extras[name].shape[:1])
        # Where an ending shows no legal action, all count as legal, as they do in training.
        extras[name] = masks | ~values.has_options(actions, masks)[:, None]
    return extras


def _extra(name: str, value: Any, batch: tuple[int, ...]) -> Any:
    array = values.read_any(name, value)
    if not array.size:
        raise SpaceError(f"{name} is empty")
    array = _rows(name, array, array.shape[len(batch) :], batch)
    stored = array.astype(jax.dtypes.canonicalize_dtype(array.dtype))
    if array.dtype.kind in "iu" and (stored != array).any():
        raise SpaceError(f"{name} does not fit in 32 bits")
    return stored


def stretches_of(
    source: Any, spaces: Spaces, infos: Collection[str] | None = None
) -> Iterator[Stretch]:
    """The checked rows of anything that `Buffer.extend` takes.

    Minari records every info of an environment. Any `infos` name those that become extras.
    """
    if isinstance(source, str | os.PathLike):
        source = _open(os.fspath(source))
    if isinstance(source, StoredRows):
        spaces.require(source.store.spaces, "other replay", "replay")
        return source.by_episode()
    if hasattr(source, "iterate_episodes"):
        source = minari.fields_of(source, spaces.action, infos)
    return iter([read_dataset(spaces, source)])


def _open(name: str) -> Any:
    for path in map(Path, filter(os.path.isfile, (name, f"{name}.zip"))):
        if _is_checkpoint(path):
            return StoredRows(*files.load_rows(path))
        return _nested(zips.read_npz(path))
    return minari.open_dataset(name)


def _is_checkpoint(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return not all(name.endswith(".npy") for name in archive.namelist())
    except Exception:  # noqa: BLE001 - its reader says what is wrong
        return path.suffix == ".zip"


def _nested(arrays: dict[str, Any]) -> dict[str, Any]:
    """Names such as `observations/position` stand for the parts of a Dict or a Tuple."""
    tree: dict[Any, Any] = {}
    for name, array in sorted(arrays.items()):  # a name comes before those that it starts
        *steps, last = name.split("/")
        branch = tree
        for step in steps:
            branch = branch.setdefault(step, _Parts())
            if not isinstance(branch, _Parts):
                raise SpaceError(f"The data has both {step!r} and {name!r}.")
        branch[last] = array
    return tree


class _Parts(dict[Any, Any]):
    def __missing__(self, index: Any) -> Any:
        if isinstance(index, int):
            return self[str(index)]
        raise KeyError(index)
