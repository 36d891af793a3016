"""The tracker: frames in, objects out."""

import itertools
import string
from typing import Any, NamedTuple, Self

import numpy as np
from gymnasium import spaces

from rollwright.agents.loading import require_kind
from rollwright.envs.values import Array
from rollwright.errors import DiscoveryError, SettingError, SpaceError
from rollwright.skills.vision.finding import find
from rollwright.skills.vision.scenery import Scenery, Tiles
from rollwright.skills.vision.screen import Film, Screen, is_image
from rollwright.skills.vision.sprites import Follower, Kinds
from rollwright.storage import checkpoint, manifests

_LEAST_FRAMES = 100
_INKS = (
    (255, 64, 255),
    (0, 255, 255),
    (255, 255, 0),
    (64, 255, 64),
    (255, 128, 0),
    (128, 160, 255),
)
_DRAWN_SIDE = 420  # pixels, to which a small frame is enlarged


class _Entry(NamedTuple):
    rows: slice
    """Of the memory."""
    size: Array


class Tracker:
    """Finds the objects in a game's frames, and follows them. `fit` makes one, from no labels.

    Its objects are named A, B and so on. Each is a `(row, column, 1)` of its centre in pixels, or
    has 0 as its attribute while it is absent. A group of n like ones has the shape `(n, 3)`.
    """

    algorithm = "tracker"
    observation_space: spaces.Dict
    """Of the objects that `track` gives."""

    def __init__(self, screen: Screen, scenery: Scenery, kinds: Kinds) -> None:
        self._screen, self._scenery, self._kinds = screen, scenery, kinds
        self._follower = Follower(kinds, scenery)
        tiles = scenery.tiles
        counts = [*kinds.counts.tolist(), *(len(each.corners) for each in tiles)]
        sizes, ends = [*kinds.sizes, *(each.size for each in tiles)], np.cumsum(counts).tolist()
        self._entries = {
            name: _Entry(slice(end - count, end), size)
            for name, count, end, size in zip(
                string.ascii_uppercase, counts, ends, sizes, strict=False
            )
        }
        self._sprites = len(sprites := self._follower.blank())
        places = np.concatenate([sprites[:, :2], *(e.corners + e.size / 2 for e in tiles)])
        self._blank = np.zeros((len(places), 5), np.float32)
        self._blank[:, :2], self._blank[: len(sprites)] = places, sprites
        self._side = max(scenery.thresholds.shape)
        self.observation_space = spaces.Dict(
            {
                name: spaces.Box(0, self._side, (3,) if count == 1 else (count, 3))
                for name, count in zip(self._entries, counts, strict=False)
            }
        )

    @classmethod
    def fit(cls, *experiences: Any) -> Self:
        """From results of `rw.collect`: some 2,000 frames, from several episodes."""
        film = Film()
        for each in experiences:
            frames = getattr(each, "observations", None)
            if not (
                isinstance(frames, np.ndarray) and is_image(spaces.Box(0, 1, frames.shape[1:]))
            ):
                raise SpaceError(
                    "A tracker needs what rw.collect gives, with images as observations."
                )
            film.extend(frames, each.episode_starts)
        return cls._of(film)

    @classmethod
    def _of(cls, film: Film) -> Self:
        if film.screen is None or len(film) < _LEAST_FRAMES:
            raise SettingError(f"A tracker needs at least {_LEAST_FRAMES} frames, not {len(film)}.")
        scenery, kinds = find(film)
        if kinds is None:
            share = np.mean([scenery.separate(film[i])[0].mean() for i in range(0, len(film), 10)])
            raise DiscoveryError(
                f"Watching found no object: in {len(film):,} frames, {share:.1%} of the pixels "
                "differed from a still background, and no patch of them kept its looks while it "
                "moved. A view that scrolls or turns cannot be tracked."
            )
        return cls(film.screen, scenery, kinds)

    def __str__(self) -> str:
        def described(name: str, entry: _Entry) -> str:
            count, (height, width) = entry.rows.stop - entry.rows.start, entry.size
            return f"{f'{count} of ' * (count > 1)}{name} ({height} by {width})"

        return ", ".join(described(*each) for each in self._entries.items())

    # Tracking

    def track(
        self, observation: Any, memory: Array | None = None
    ) -> tuple[dict[str, Array], Array]:
        """The objects in one observation, and the memory to pass in with its episode's next."""
        if list(np.shape(observation)) != self._screen.shape:
            raise SpaceError(
                f"This tracker takes frames of shape {tuple(self._screen.shape)}, not "
                f"{np.shape(observation)}."
            )
        if memory is not None and np.shape(memory) != self._blank.shape:
            raise SettingError("memory must be None, or what track returned.")
        memory, sprites = (self._blank if memory is None else memory).copy(), self._sprites
        frame = self._screen.frame(observation)
        mask, leads = self._scenery.separate(frame)
        if np.count_nonzero(mask) > mask.size / 2:  # a flash, or some other screen
            mask[:] = False
        elif leads:  # a tile that is wholly covered stays as it was
            lead = np.concatenate(leads)
            memory[sprites:, 4] = np.where(lead == 0, memory[sprites:, 4], lead < 0)
        memory[:sprites] = self._follower.follow(memory[:sprites], frame, mask)
        rows = memory[:, :3].clip(0, self._side)
        rows[:sprites, 2] = self._follower.is_present(memory[:sprites])
        rows[sprites:, 2] = memory[sprites:, 4] == 0
        shapes = ((name, space.shape) for name, space in self.observation_space.items())
        return {
            name: rows[self._entries[name].rows].reshape(shape) for name, shape in shapes
        }, memory

    def draw(self, observation: Any, objects: dict[str, Array]) -> Array:
        """An RGB picture of an observation, with a box round each object that is present."""
        frame, zoom = self._screen.frame(observation), max(_DRAWN_SIDE // self._side, 1)
        colours = frame[..., :3] if frame.shape[2] >= 3 else frame[..., [0, 0, 0]]
        picture = colours.repeat(zoom, 0).repeat(zoom, 1)
        for name, ink in reversed(self.inks().items()):
            entry = self._entries[name]
            members = np.reshape(objects[name], (-1, 3))
            for centre in members[members[:, 2] != 0, :2]:
                corners = np.rint(
                    [centre - entry.size / 2, centre + entry.size / 2] * np.array(zoom)
                )
                limits = np.subtract(picture.shape[:2], 1)
                (top, left), (bottom, right) = (corners - [[1], [0]]).clip(0, limits).astype(int)
                picture[[top, bottom], left : right + 1] = ink
                picture[top : bottom + 1, [left, right]] = ink
        return picture

    def inks(self) -> dict[str, tuple[int, int, int]]:
        """The colour in which `draw` marks each object."""
        return dict(zip(self._entries, itertools.cycle(_INKS)))

    # Files

    def save(self, path: checkpoint.Target) -> None:
        """Write it, for `rw.load`."""
        checkpoint.write(path, self.to_checkpoint())

    def to_checkpoint(self, *, replay: bool = False) -> checkpoint.Checkpoint:
        scenery = self._scenery
        manifest = {
            "kind": self.algorithm,
            "algorithm": self.algorithm,
            "screen": self._screen._asdict(),
            "tile_groups": len(scenery.tiles),
        }
        arrays = {"background": scenery.background, "thresholds": scenery.thresholds}
        for number, tiles in enumerate(scenery.tiles):
            arrays |= {f"{number}.{name}": array for name, array in tiles._asdict().items()}
        return checkpoint.Checkpoint(manifest, {"scenery": arrays, "kinds": self._kinds._asdict()})

    @classmethod
    def load(cls, path: checkpoint.Target) -> Self:
        """Open what `save` wrote, as `rw.load` does."""
        with checkpoint.opened(path) as saved:
            require_kind(saved, path, cls.algorithm)
            return cls.from_checkpoint(saved, path, None, {})

    @classmethod
    def from_checkpoint(
        cls, saved: checkpoint.Checkpoint, path: Any, env: Any, settings: dict[str, Any]
    ) -> Self:
        if env is not None or settings:
            raise SettingError(f"{path} holds a tracker, which takes no env and no settings.")
        with checkpoint.interpreting(path):
            arrays, kinds = saved.parts["scenery"], Kinds(**saved.parts["kinds"])
            groups = range(manifests.count(saved.manifest["tile_groups"], "tile_groups"))
            tiles = [Tiles._make(arrays[f"{n}.{name}"] for name in Tiles._fields) for n in groups]
            screen, background = Screen(**saved.manifest["screen"]), arrays["background"]
            _require_fit(screen, background, kinds, tiles)
            tracker = cls(screen, Scenery(background, arrays["thresholds"], tiles), kinds)
            tracker.track(np.zeros(screen.shape, np.uint8))
        return tracker


def _require_fit(screen: Screen, background: Array, kinds: Kinds, tiles: list[Tiles]) -> None:
    """Refuse sizes that would take memory out of all proportion to the file."""
    if not all(array.size for array in (background, *kinds, *itertools.chain(*tiles))):
        raise ValueError("one of its arrays is empty")
    sizes = np.concatenate([kinds.sizes, *([each.size] for each in tiles)])
    counts = np.concatenate([kinds.counts, screen.shape, [len(each.corners) for each in tiles]])
    is_plain = len(sizes) <= len(string.ascii_uppercase) and len(screen.shape) <= 4
    are_small = ((counts >= 1) & (counts <= 1024)).all() and np.prod(
        screen.shape
    ) <= 1024 * background.size
    are_drawable = ((sizes >= 1) & (sizes <= background.shape[:2])).all()
    covered = sum(len(each.corners) * each.size.prod() for each in tiles)
    if not (is_plain and are_small and are_drawable and covered <= 2 * background.size):
        raise ValueError("its objects do not fit its frames")
