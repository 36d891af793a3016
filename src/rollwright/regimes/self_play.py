"""Self-play: one learner on both sides of a game, against copies of itself."""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import jax
import msgspec
import numpy as np
from numpy.typing import ArrayLike

from rollwright.agents.agent import Agent
from rollwright.agents.algorithms import load
from rollwright.agents.regime import Regime
from rollwright.envs.base import EnvBatch
from rollwright.envs.games.joint import JointGame, JointParallelEnv, joint_of
from rollwright.envs.games.opening import gives_game
from rollwright.envs.games.parallel import is_pettingzoo
from rollwright.envs.opening import EnvSpec
from rollwright.envs.values import Array
from rollwright.errors import SettingError, spell_checked, unknown
from rollwright.evaluation import video
from rollwright.evaluation.evaluate import Evaluation, evaluate
from rollwright.regimes.seats import SLOT, HostSeats, Seating, as_other, seat
from rollwright.settings import checks
from rollwright.settings.checks import steps_in
from rollwright.settings.declaration import Missing, checked
from rollwright.settings.regimes import SelfPlaySettings
from rollwright.storage import manifests
from rollwright.storage.atomic import PathLike
from rollwright.storage.checkpoint import Checkpoint
from rollwright.storage.manifests import Count
from rollwright.storage.trees import from_named, to_named
from rollwright.training.functions import Policy


def rating(opponents: ArrayLike, points: ArrayLike) -> float:
    """The likeliest rating of a player who took these `points` (1, ½ or 0) from such opponents.

    One more draw, against the strongest, keeps it finite after a clean sweep.
    """
    opponents = np.asarray(opponents)
    opponents, earned = np.append(opponents, opponents.max()), np.asarray(points).sum() + 0.5
    low, high = opponents.min() - 4000.0, opponents.max() + 4000.0
    for _ in range(50):
        middle = (low + high) / 2
        expected = (1 / (1 + 10 ** ((opponents - middle) / 400))).sum()
        low, high = (middle, high) if expected < earned else (low, middle)
    return float(low)


class Champion(NamedTuple):
    policy: Policy
    elo: float
    step: int
    """When it was promoted."""


@dataclasses.dataclass(frozen=True, eq=False)
class Match:
    """What `SelfPlay.play` gives."""

    scores: Array
    """Each game's score difference: half of one's return less the opponent's."""
    cut: Array
    """Whether each game was cut short: at `match_horizon`, or because it seemed endless."""

    @classmethod
    def _of(cls, games: Evaluation) -> "Match":
        return cls(games.info["score_difference"], games.cut)

    @property
    def wins(self) -> int:
        """Games with a score difference above 0."""
        return int((self.scores > 0).sum())

    @property
    def draws(self) -> int:
        """Games with a score difference of 0."""
        return int((self.scores == 0).sum())

    @property
    def losses(self) -> int:
        """Games with a score difference below 0."""
        return int((self.scores < 0).sum())

    @property
    def mean(self) -> float:
        """The mean score difference."""
        return float(self.scores.mean())

    @property
    def points(self) -> Array:
        """For each game, 1 for a win and ½ for a draw."""
        return (self.scores > 0) + 0.5 * (self.scores == 0)

    def __str__(self) -> str:
        tally = f"{self.wins} won, {self.draws} drawn, {self.losses} lost"
        cut = f"; {self.cut.sum()} cut short" if self.cut.any() else ""
        return f"{tally}; mean score difference {self.mean:+.2f}{cut}"


OWN_COPIES = ("champion", "latest", "archive")
"""The opponents that are copies of the learner. All others are fixed."""
NAMES = (*OWN_COPIES, "random", "scripted")
"""Any other text is a checkpoint's path."""


def script_of(joint: Any) -> Any:
    """The game's own scripted player, if it has one."""
    return getattr(joint.game, "scripted", None) if isinstance(joint, JointGame) else None


def fixed(opponent: Any, joint: Any) -> Any:
    """An agent, a function, a checkpoint, "random" or "scripted"."""
    if isinstance(opponent, Missing):
        return "random"  # until it is passed again, training is refused
    if not isinstance(opponent, str | Path) or opponent == "random":
        return as_other(opponent)
    if opponent == "scripted":
        if (script := script_of(joint)) is None:
            raise SettingError("This game has no scripted opponent.")
        return script
    if not any(Path(f"{opponent}{suffix}").is_file() for suffix in ("", ".zip")):
        raise SettingError(f"{unknown('opponent', opponent, NAMES)} No checkpoint has that name.")
    return as_other(load(opponent, with_replay=False))


class SelfPlay(Regime):
    """Train in a two-player game, on a side that a coin picks for each game.

    Every `match_every` steps the learner plays the champion and other members of the archive. It
    gets an Elo rating, and becomes champion if its mean score difference passes `promotion_score`.
    It also takes the settings of its `learner`.

    Args:
        policy: Such as "MlpPolicy".
        game: A `rw.envs.CompiledGame` or a PettingZoo parallel game; or its id, or its factory.
    """

    algorithm = "selfplay"
    settings_class = SelfPlaySettings
    regime_settings: SelfPlaySettings
    elo = 0.0
    """The learner's rating in the latest match. That of the untrained policy is 0."""
    promotions = 0
    """How often the learner has become champion."""

    def __init__(self, policy: str | None, game: Any, **settings: Any) -> None:
        super().__init__(policy, game, **settings)
        self._archive = [Champion(self.policy_state, 0.0, 0)]
        self._fill_bench()
        self.update_envs()

    def _fill_bench(self) -> None:
        """The opponents in training. Games keep theirs, so a newcomer waits for a free slot."""
        self._bench = [self._archive[-1].policy] * 2 * (self.opponent in ("champion", "archive"))
        self._bench += [self.policy_state] * bool(self._latest_share)
        self._current, self._is_waiting = 0, False

    @property
    def _latest_share(self) -> float:
        return 1.0 if self.opponent == "latest" else self.regime_settings.latest_share

    # Playing

    @property
    def champion(self) -> Agent:
        """The best policy so far, as an ordinary agent."""
        return self.ordinary_agent(self._archive[-1].policy, None, self.base_seed)

    @property
    def archive(self) -> list[Agent]:
        """The champions that are kept, oldest first, as ordinary agents."""
        return [self.ordinary_agent(each.policy, None, self.base_seed) for each in self._archive]

    @spell_checked
    def play(
        self,
        opponent: Any = "champion",
        games: int = 100,
        *,
        deterministic: bool = True,
        seed: int | None = 0,
    ) -> Match:
        """Play a match, in games of its own, so that training is not disturbed.

        Args:
            opponent: Any that the constructor takes.
            games: How many to play.
            deterministic: Whether this agent takes its likeliest actions.
            seed: Of the games, and of sampled actions.
        """
        games = checked("games", games, checks.count())
        stage, horizon = self._against(opponent), self.regime_settings.match_horizon
        return Match._of(
            evaluate(self, stage, games, deterministic=deterministic, seed=seed, horizon=horizon)
        )

    @spell_checked
    def record(
        self,
        path: PathLike,
        opponent: Any = "champion",
        games: int = 1,
        *,
        deterministic: bool = True,
        seed: int = 0,
        max_steps: int = 10_000,
    ) -> Evaluation:
        """`play`, recorded for at most `max_steps` into a file that ends in .mp4 or .gif."""
        stage = self._against(opponent, render_mode="rgb_array")
        options: dict[str, Any] = {"episodes": games, "max_steps": max_steps, "env": stage}
        return video.record(self, Path(path), seed=seed, deterministic=deterministic, **options)

    def evaluation_env(
        self, env: Any, env_kwargs: Mapping[str, Any], render_mode: str | None
    ) -> EnvSpec:
        if not (env is None or gives_game(env, env_kwargs)):
            return EnvSpec(env, dict(env_kwargs))
        source = self.source_for(env, env_kwargs)
        joint = joint_of(source.env, source.env_kwargs, render_mode)
        return EnvSpec(Seating(joint, None, [script_of(joint) or "random"]), {})

    def _against(self, opponent: Any, render_mode: str | None = None) -> Seating:
        source = self.source_for(None, {})
        joint = joint_of(source.env, source.env_kwargs, render_mode)
        if opponent == "latest":
            return Seating(joint, None, [self.freeze()])
        if opponent in OWN_COPIES:
            members = self._archive[-1:] if opponent == "champion" else self._archive
            return Seating(joint, None, [self.freeze(each.policy) for each in members])
        return Seating(joint, None, [fixed(opponent, joint)])

    # Training

    def open_envs(self, source: EnvSpec, n_envs: int | None, backend: str) -> EnvBatch:
        joint = joint_of(*source)
        others = [] if self.opponent in OWN_COPIES else [fixed(self.opponent, joint)]
        if is_pettingzoo(source.env) and (n_envs or 1) == 1 and backend != "subprocess":
            joint = JointParallelEnv(source.env)
        return Seating(joint, None, others).open(n_envs, backend)

    def update_envs(self) -> None:
        if self.opponent in OWN_COPIES:
            players = [self.freeze(policy) for policy in self._bench]
            chances = [
                (1 - self._latest_share) * (slot == self._current) for slot in range(len(players))
            ]
            chances[-1] += self._latest_share
            seat(self.envs, players, chances)

    def on_training_start(self) -> None:
        total, period = self.total_timesteps, self.regime_settings.match_every
        is_late = isinstance(period, int) and total < period
        if self.opponent in ("champion", "archive") and is_late and not self.promotions:
            warnings.warn(
                f"Training ends at step {total:,}, before the first match, so the opponent stays "
                f"untrained. Lower match_every, which is {period:,}, or leave it out.",
                stacklevel=6,
            )

    def _period(self, setting: float | str, usual: int) -> int:
        """Unless it is given in steps, it has room for an update."""
        rollout = self.rollout_length * self.n_envs
        return steps_in(self.total_timesteps, setting, least=rollout, usual=usual)

    @property
    def _match_period(self) -> int:
        return self._period(self.regime_settings.match_every, 100_000)

    @property
    def _swap_period(self) -> int:
        swaps = self._latest_share or self.opponent == "archive" or self._is_waiting
        return self._period(self.regime_settings.swap_every, 4096) if swaps else 0

    def due_in(self) -> int:
        return min(map(self.steps_to, (self._match_period, self._swap_period)))

    def between_chunks(self) -> None:
        has_played = self.has_passed(self._match_period)
        if has_played:
            self._hold_match()
        if has_played or self.has_passed(self._swap_period):
            self._swap()

    def _swap(self) -> None:
        free = 1 - self._current
        if self._latest_share:
            self._bench[-1] = self.policy_state
        if (self._is_waiting or self.opponent == "archive") and (free not in self._slots_in_use()):
            index = self.generator(0).integers(len(self._archive))
            self._bench[free] = self._archive[index if self.opponent == "archive" else -1].policy
            self._current, self._is_waiting = free, False
        self.update_envs()

    def _hold_match(self) -> None:
        *earlier, champion = self._archive
        final, ratings = self._challenge([champion])
        points = final.points
        if earlier:
            chosen = self.generator(1).integers(len(earlier), size=2)
            rest, more = self._challenge([earlier[index] for index in chosen])
            points, ratings = np.append(points, rest.points), np.append(ratings, more)
        self.elo = rating(ratings, points)
        needed = self.regime_settings.promotion_score
        if isinstance(needed, str):  # beyond luck, whatever the game's units
            needed = min(2 * final.scores.std() / len(final.scores) ** 0.5, 0.5)
        if final.mean > needed:
            self._promote()
        results = {name: getattr(final, name) for name in ("wins", "draws", "losses")}
        results |= {"score_difference": final.mean, "elo": self.elo, "promotions": self.promotions}
        self.logger.record_row({f"match/{name}": value for name, value in results.items()})

    def _challenge(self, members: Sequence[Champion]) -> tuple[Match, Any]:
        """Games in which both sides sample their actions, and the rating of each one's opponent."""
        players = [self.freeze(member.policy) for member in members]
        games = evaluate(
            self.freeze(),
            Seating(joint_of(*self.env_source), None, players),
            self.regime_settings.match_games,
            deterministic=False,
            seed=int(self.generator(2).integers(2**30)),
            log_info=[SLOT],
            horizon=self.regime_settings.match_horizon,
        )
        ratings = np.array([member.elo for member in members])
        return Match._of(games), ratings[games.info[SLOT].astype(int)]

    def _promote(self) -> None:
        self._archive.append(Champion(self.policy_state, self.elo, self.num_timesteps))
        self.promotions, self._is_waiting = self.promotions + 1, self.opponent == "champion"
        while len(self._archive) > self.regime_settings.archive_size:
            ratings = np.array([member.elo for member in self._archive])
            del self._archive[1 + np.abs(ratings[2:] - ratings[:-2]).argmin()]  # the least missed

    def _slots_in_use(self) -> set[int]:
        """Those of the bench that the games under way are against."""
        if isinstance(self.envs, HostSeats):
            return set(self.envs.slots.tolist()) if self.has_open_episodes else set()
        return set(np.ravel(self.episode_states().get("episodes.state.slot", [])).tolist())

    # Files

    @staticmethod
    def without_paths(values: dict[str, Any]) -> dict[str, Any]:
        opponent = values["opponent"]
        is_path = isinstance(opponent, str) and opponent not in NAMES
        return values | {"opponent": Missing(opponent)} if is_path else values

    @property
    def _kind(self) -> list[Any]:
        """Saved games go on only against the same kind of opponent."""
        return [self.opponent if isinstance(self.opponent, str) else None, bool(self._latest_share)]

    def state(self, saved: Checkpoint, *, replay: bool) -> dict[str, Any]:
        policies = [member.policy for member in self._archive] + self._bench
        saved.parts["opponents"] = to_named(policies)
        ratings = [(member.elo, member.step) for member in self._archive]
        bench = len(self._bench), self._current, self._is_waiting
        return manifests.fields(_Saved(ratings, self._kind, *bench, self.promotions, self.elo))

    def restore(self, state: Any, saved: Checkpoint, given: Mapping[str, Any]) -> None:
        record, arrays = manifests.typed(state, _Saved, "self-play"), saved.parts["opponents"]
        count = manifests.count(len(record.archive), "archive's size", 1, len(arrays))
        template = [self.policy_state] * (count + record.bench)
        policies = jax.device_put(from_named(template, arrays), self.device)
        self._archive = [Champion(policies[i], *rated) for i, rated in enumerate(record.archive)]
        self.promotions, self.elo = record.promotions, record.elo
        self._fill_bench()
        if self._kind != record.kind:
            self.forget_episodes()
            return
        manifests.count(record.bench, "bench", len(self._bench), len(self._bench))
        self._bench, self._current, self._is_waiting = (
            policies[count:],
            record.current,
            record.is_waiting,
        )


class _Saved(msgspec.Struct):
    archive: list[tuple[float, Count]]
    """Each champion's rating, and the step of its promotion."""
    kind: list[Any]
    bench: Annotated[int, msgspec.Meta(ge=0, le=3)]
    current: Annotated[int, msgspec.Meta(ge=0, le=1)]
    is_waiting: bool
    promotions: Count
    elo: float
