"""Every blob in a film, sorted by its looks, and linked from frame to frame."""

import functools
from collections.abc import Iterator

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from rollwright.envs.values import Array
from rollwright.skills.vision.scenery import Blobs, Scenery
from rollwright.skills.vision.screen import Film
from rollwright.skills.vision.sprites import growth, is_like

_MOST_BLOBS = 300  # in a frame. With more, or with half of it changed, it is some other screen
_MOST_LOOKS = 200
_LONGEST_STEP = 0.3  # of the frame's longer side
_A_FRAME = 1e5  # as a distance, beyond any within one


class Sightings:
    """Some of a film's blobs, in the order of their `times`."""

    def __init__(self, blobs: Blobs, times: Array, episodes: Array, side: int) -> None:
        self.blobs, self.times, self.side = blobs, times, side
        self.episodes = episodes
        """Of each frame of the film."""

    @classmethod
    def of(cls, film: Film, scenery: Scenery) -> "Sightings":
        each = []
        for frame in film:
            mask = scenery.separate(frame)[0]
            blobs = scenery.blobs(frame, mask & (mask.mean() < 0.5))
            each.append(blobs if len(blobs.areas) <= _MOST_BLOBS else blobs.only(np.arange(0)))
        times = np.repeat(np.arange(len(film)), [len(blobs.areas) for blobs in each])
        blobs = Blobs._make(map(np.concatenate, zip(*each, strict=True)))
        return cls(blobs, times, np.cumsum(film.starts), max(scenery.background.shape[:2]))

    def __len__(self) -> int:
        return len(self.times)

    def only(self, chosen: Array) -> "Sightings":
        return Sightings(self.blobs.only(chosen), self.times[chosen], self.episodes, self.side)

    def looks(self) -> Iterator["Sightings"]:
        """Those that look alike, the commonest look first."""
        signatures = np.c_[self.blobs.sizes, np.rint(self.blobs.colours / 8)]
        _, firsts, counts = np.unique(signatures, return_index=True, return_counts=True, axis=0)
        is_left = np.ones(len(self), bool)
        examples = (each for each in firsts[np.argsort(-counts, kind="stable")] if is_left[each])
        for _, example in zip(range(_MOST_LOOKS), examples, strict=False):
            model = self.blobs.only(np.array([example]))
            is_as_large = np.abs(growth(self.blobs.sizes, model.sizes)[0]).max(1) <= 0.2
            chosen = is_left & is_as_large & is_like(self.blobs, model.colours, model.masses)[0]
            is_left &= ~chosen
            yield self.only(chosen)

    # Where they are

    @functools.cached_property
    def size(self) -> Array:
        """The commonest."""
        sizes, counts = np.unique(self.blobs.sizes, return_counts=True, axis=0)
        return sizes[counts.argmax()]

    @functools.cached_property
    def places(self) -> Array:
        """For each, the number of its place among the distinct ones."""
        return np.unique(self.blobs.centres, return_inverse=True, axis=0)[1].ravel()

    @property
    def home(self) -> Array:
        return np.r_[self.blobs.centres.min(0), self.blobs.centres.max(0)]

    def is_far(self, spans: Array) -> Array:
        """Whether these extents, on either axis, are more than a display's digits would cover."""
        return np.asarray((spans >= np.maximum(1.5 * self.size, self.side / 12)).any(-1))

    @property
    def at_once(self) -> int:
        """The most in a frame, but for rare accidents."""
        counts = np.bincount(self.times)
        return int(np.quantile(counts[counts > 0], 0.97, method="higher"))

    def nearest(self, times: Array, places: Array) -> tuple[Array, Array]:
        """To each place at its time: the distance, infinite if there is none, and the index."""
        points = np.c_[times * _A_FRAME, places]
        return self._tree.query(points, p=np.inf, distance_upper_bound=_A_FRAME / 2)

    @functools.cached_property
    def _tree(self) -> KDTree:
        return KDTree(np.c_[self.times * _A_FRAME, self.blobs.centres])

    def passes(self, places: Array) -> Array:
        """For each place: whether one of these has come by it on its travels."""
        ways = KDTree(self.blobs.centres[self.is_travelling])
        return ways.query(places, p=np.inf)[0] <= self.size.max() + self.speed

    # How they move

    @functools.cached_property
    def links(self) -> Array:
        """Rows of a sighting and its successor: each other's nearest, within one episode.

        A successor may come after up to two frames that show nothing of this look.
        """
        shown = np.unique(self.times)
        following = np.append(shown[1:], -1)[shown.searchsorted(self.times)]
        distances, later = self.nearest(following, self.blobs.centres)
        is_soon = (following - self.times <= 3) & (distances <= _LONGEST_STEP * self.side)
        first = np.flatnonzero(is_soon & (self.episodes[following] == self.episodes[self.times]))
        _, back = self.nearest(self.times[first], self.blobs.centres[later[first]])
        return np.c_[first, later[first]][back == first]

    @functools.cached_property
    def steps(self) -> Array:
        """The length of each link."""
        return np.abs(np.diff(self.blobs.centres[self.links], axis=1)).max((1, 2), initial=0)

    @property
    def speed(self) -> float:
        moves = self.steps[self.steps > 0]
        return float(np.quantile(moves, 0.9)) if len(moves) else 0.0

    @functools.cached_property
    def tracks(self) -> Array:
        """For each, the number of its chain of links, which a jump breaks."""
        links = self.links[self.steps <= 2.5 * self.speed]
        graph = sparse.coo_array((np.ones(len(links)), links.T), (len(self),) * 2)
        return sparse.csgraph.connected_components(graph, directed=False)[1]

    @functools.cached_property
    def is_travelling(self) -> Array:
        """For each: whether its track goes far, and by way of several places."""
        tracks, centres = self.tracks, self.blobs.centres
        low, high = np.full((2, tracks.max() + 1, 2), [[[np.inf]], [[-np.inf]]])
        np.minimum.at(low, tracks, centres)
        np.maximum.at(high, tracks, centres)
        places = np.bincount(np.unique(np.c_[tracks, self.places], axis=0)[:, 0])
        return (self.is_far(high - low) & (places >= 3))[tracks]

    @property
    def is_continuous(self) -> bool:
        """Whether a frame says where they are in the next, as it does not of twinkling."""
        shown = np.unique(self.times)
        following = shown[(shown.searchsorted(self.times) + 1) % len(shown)]
        any_other = np.random.default_rng(0).choice(shown, len(self))
        soon, later = (
            self.nearest(t, self.blobs.centres)[0].mean() for t in (following, any_other)
        )
        return bool(soon < 0.7 * later)
