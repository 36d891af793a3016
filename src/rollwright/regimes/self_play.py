"""Self-play: one learner on both sides of a game, against copies of itself."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from rollwright.agents.agent import Agent
from rollwright.envs.games.compiled import JointGame
from rollwright.envs.games.opening import gives_game, joint_of
from rollwright.envs.games.pettingzoo import JointParallelEnv, is_pettingzoo
from rollwright.envs.host.base import HostEnvs, Recipe
from rollwright.errors import SettingError, spell_checked, unknown
from rollwright.maths import elo
from rollwright.maths.randomness import Stream, derived_seed
from rollwright.regimes.matches import Champion, Match
from rollwright.regimes.regime import Parts, Regime
from rollwright.regimes.seats.results import SLOT
from rollwright.regimes.seats.seating import Seating, as_other, seat, slots_in_use
from rollwright.settings.declaration import Missing
from rollwright.settings.regimes import SelfPlaySettings
from rollwright.storage.atomic import PathLike
from rollwright.storage.trees import from_named, to_named
from rollwright.training import video
from rollwright.training.callbacks.base import NEVER, ChunkCallback
from rollwright.training.evaluation import Evaluation, evaluate
from rollwright.training.frozen import Frozen

_OWN_COPIES = ("champion", "latest", "archive")


class SelfPlay(Regime):
    """Train in a two-player game, on a side that a coin picks for each game.

    Every `match_every` steps the learner plays the champion and other members of the archive. It
    gets an Elo rating, and becomes champion if its mean score difference passes `promotion_score`.
    """

    algorithm = "selfplay"
    settings_class = SelfPlaySettings
    regime: SelfPlaySettings

    def __init__(self, policy: str, game: Any, **settings: Any) -> None:
        super().__init__(policy, game, **settings)
        self._archive = [Champion(self.engine.policy, 0.0, 0)]
        self.promotions, self.elo = 0, 0.0
        self._fill_bench()
        self._prepare()

    def _fill_bench(self) -> None:
        """The opponents in training. Games keep theirs, so a newcomer waits for a free slot."""
        self._bench = [self._archive[-1].policy] * 2 * (self.opponent in ("champion", "archive"))
        self._bench += [self.engine.policy] * bool(self._latest_share)
        self._current, self._is_waiting = 0, False

    @property
    def _latest_share(self) -> float:
        return 1.0 if self.opponent == "latest" else self.regime.latest_share

    # Playing

    @property
    def champion(self) -> Agent:
        """The best policy so far, as an ordinary agent."""
        return self._ordinary(self._archive[-1].policy, None, self.engine.seed)

    @property
    def archive(self) -> list[Agent]:
        """The champions that are kept, oldest first, as ordinary agents."""
        return [self._ordinary(each.policy, None, self.engine.seed) for each in self._archive]

    @spell_checked
    def play(
        self,
        opponent: Any = "champion",
        games: int = 100,
        *,
        deterministic: bool = True,
        seed: int | None = 0,
    ) -> Match:
        """Play games of their own against any `opponent` that training takes."""
        stage, horizon = self._against(opponent), self.regime.match_horizon
        return Match.of(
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
        """Film a match, as MP4 or GIF."""
        stage = self._against(opponent, render_mode="rgb_array")
        options: dict[str, Any] = {"episodes": games, "max_steps": max_steps, "env": stage}
        return video.record(self, Path(path), seed=seed, deterministic=deterministic, **options)

    def stage(self, env: Any, env_kwargs: Mapping[str, Any], render_mode: str | None) -> Recipe:
        if not (env is None or gives_game(env, env_kwargs)):
            return Recipe(env, dict(env_kwargs))
        source = self._own(env_kwargs) if env is None else Recipe(env, dict(env_kwargs))
        joint = joint_of(*source, render_mode)
        return Recipe(Seating(joint, None, [_script_of(joint) or "random"]), {})

    def _against(self, opponent: Any, render_mode: str | None = None) -> Seating:
        joint = joint_of(*self._own({}), render_mode)
        if opponent == "latest":
            return Seating(joint, None, [Frozen(self.engine)])
        if opponent in _OWN_COPIES:
            members = self._archive[-1:] if opponent == "champion" else self._archive
            return Seating(joint, None, [Frozen(self.engine, each.policy) for each in members])
        return Seating(joint, None, [_fixed(opponent, joint)])

    # Training

    def _open_wrapped(self, source: Recipe, n_envs: int | None, backend: str) -> HostEnvs:
        joint = joint_of(*source)
        others = [] if self.opponent in _OWN_COPIES else [_fixed(self.opponent, joint)]
        if is_pettingzoo(source.env) and (n_envs or 1) == 1 and backend != "subprocess":
            joint = JointParallelEnv(source.env)
        return Seating(joint, None, others).open(n_envs, backend)

    def _prepare(self) -> None:
        if self.opponent in _OWN_COPIES:
            players = [Frozen(self.engine, policy) for policy in self._bench]
            chances = [
                (1 - self._latest_share) * (slot == self._current) for slot in range(len(players))
            ]
            chances[-1] += self._latest_share
            seat(self.engine.attached.envs, players, chances)

    def _conductor(self) -> ChunkCallback:
        total, period = self.engine.run.total_timesteps, self.regime.match_every
        if self.opponent in ("champion", "archive") and total < period and not self.promotions:
            warnings.warn(
                f"Training ends at step {total:,}, before the first match, so the opponent stays "
                f"untrained. Lower match_every, which is {period:,}.",
                stacklevel=4,
            )
        return super()._conductor()

    @property
    def _swap_period(self) -> int:
        swaps = self._latest_share or self.opponent == "archive" or self._is_waiting
        return self.regime.swap_every if swaps else 0

    def _due_in(self) -> int:
        return min(map(self._steps_to, (self.regime.match_every, self._swap_period)))

    def _conduct(self) -> None:
        has_played = self._has_passed(self.regime.match_every)
        if has_played:
            self._hold_match()
        if has_played or self._has_passed(self._swap_period):
            self._swap()

    def _swap(self) -> None:
        free = 1 - self._current
        if self._latest_share:
            self._bench[-1] = self.engine.policy
        if (self._is_waiting or self.opponent == "archive") and (
            free not in slots_in_use(self.engine)
        ):
            index = self._random(0).integers(len(self._archive))
            self._bench[free] = self._archive[index if self.opponent == "archive" else -1].policy
            self._current, self._is_waiting = free, False
        self._prepare()

    def _hold_match(self) -> None:
        *earlier, champion = self._archive
        final, ratings = self._challenge([champion])
        points = final.points
        if earlier:
            chosen = self._random(1).integers(len(earlier), size=2)
            rest, more = self._challenge([earlier[index] for index in chosen])
            points, ratings = np.append(points, rest.points), np.append(ratings, more)
        self.elo = elo.rating(ratings, points)
        if final.mean > self.regime.promotion_score:
            self._promote()
        results = {name: getattr(final, name) for name in ("wins", "draws", "losses")}
        results |= {"score_difference": final.mean, "elo": self.elo, "promotions": self.promotions}
        self.logger.record_row({f"match/{name}": value for name, value in results.items()})

    def _challenge(self, members: Sequence[Champion]) -> tuple[Match, Any]:
        """Games in which both sides sample their actions, and the rating of each one's opponent."""
        players = [Frozen(self.engine, member.policy) for member in members]
        games = evaluate(
            Frozen(self.engine),
            Seating(joint_of(*self._source), None, players),
            self.regime.match_games,
            deterministic=False,
            seed=int(self._random(2).integers(2**30)),
            log_info=[SLOT],
            horizon=self.regime.match_horizon,
        )
        ratings = np.array([member.elo for member in members])
        return Match.of(games), ratings[games.info[SLOT].astype(int)]

    def _promote(self) -> None:
        self._archive.append(Champion(self.engine.policy, self.elo, self.num_timesteps))
        self.promotions, self._is_waiting = self.promotions + 1, self.opponent == "champion"
        while len(self._archive) > self.regime.archive_size:
            ratings = np.array([member.elo for member in self._archive])
            del self._archive[1 + np.abs(ratings[2:] - ratings[:-2]).argmin()]  # the least missed

    def _random(self, purpose: int) -> np.random.Generator:
        seed = derived_seed(self.engine.seed, Stream.REGIME, self.engine.snapshot().clock)
        return np.random.default_rng([seed, purpose])

    # Files

    @property
    def _kind(self) -> list[Any]:
        """Saved games go on only against the same kind of opponent."""
        return [self.opponent if isinstance(self.opponent, str) else None, bool(self._latest_share)]

    def _state(self) -> tuple[dict[str, Any], Parts]:
        state = {
            "archive": [[member.elo, member.step] for member in self._archive],
            "kind": self._kind,
            "bench": len(self._bench),
            "current": self._current,
            "is_waiting": self._is_waiting,
            "promotions": self.promotions,
            "elo": self.elo,
        }
        policies = [member.policy for member in self._archive] + self._bench
        return state, {"opponents": to_named(policies)}

    def _restore(self, state: Any, parts: Parts, given: Mapping[str, Any]) -> None:
        count = len(state["archive"])
        template = [self.engine.policy] * (count + min(int(state["bench"]), 3))
        policies = jax.device_put(from_named(template, parts["opponents"]), self.device)
        self._archive = [
            Champion(policy, float(rating), int(step))
            for policy, (rating, step) in zip(policies, state["archive"], strict=False)
        ]
        self._bench, self._current = policies[count:], int(state["current"])
        self._is_waiting, self.promotions = bool(state["is_waiting"]), int(state["promotions"])
        self.elo = float(state["elo"])
        if self._kind != state["kind"]:
            self._fill_bench()
            self.engine.detached = self.engine.detached._replace(episodes={})


class SaveChampion(ChunkCallback):
    """Save a `SelfPlay` whenever its learner becomes champion."""

    def __init__(self, path: PathLike) -> None:
        super().__init__()
        self.path = Path(path)

    def _init_callback(self) -> None:
        if not isinstance(self.model, SelfPlay):
            raise SettingError("SaveChampion is for SelfPlay. Other agents have EvalCallback.")
        self._promotions = self.model.promotions

    def due_in(self) -> int:
        return NEVER

    def on_settled(self) -> None:
        if self.model.promotions > self._promotions:
            self._promotions = self.model.promotions
            self.model.save(self.path)


def _script_of(joint: Any) -> Any:
    return getattr(joint.game, "scripted", None) if isinstance(joint, JointGame) else None


def _fixed(opponent: Any, joint: Any) -> Any:
    """A fixed opponent, as a seat takes it."""
    if isinstance(opponent, Missing):
        return "random"  # until it is passed again, training is refused
    if not isinstance(opponent, str | Path) or opponent == "random":
        return as_other(opponent)
    if opponent == "scripted":
        if (script := _script_of(joint)) is None:
            raise SettingError("This game has no scripted opponent.")
        return script
    if not any(Path(f"{opponent}{suffix}").is_file() for suffix in ("", ".zip")):
        known = (*_OWN_COPIES, "random", "scripted")
        raise SettingError(f"{unknown('opponent', opponent, known)} No checkpoint has that name.")
    from rollwright.regimes.catalog import load  # noqa: PLC0415 - the catalog imports this file

    return as_other(load(opponent, with_replay=False))
