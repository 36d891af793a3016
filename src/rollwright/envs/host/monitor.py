"""SB3's `Monitor` and its files. Worker processes import this, so it needs no JAX."""

import collections
import csv
import io
import json
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, SupportsFloat

import gymnasium

from rollwright.envs.host.scoring import RewardTap
from rollwright.envs.values import read_scalar
from rollwright.errors import EnvError, SettingError, unknown
from rollwright.settings import checks
from rollwright.settings.declaration import checked
from rollwright.storage.atomic import PathLike, append, writing

SUFFIX = "monitor.csv"


class ResultsWriter:
    """A line of JSON after `#`, and then a table with a row for each episode.

    Args:
        filename: A folder, or a name to which `.monitor.csv` is added unless it ends so.
        header: What the first line holds. `load_results` needs its `t_start`.
        extra_keys: The columns after `r`, `l` and `t`.
        override_existing: Start the file anew, rather than adding to it.
    """

    def __init__(
        self,
        filename: PathLike = "",
        header: Mapping[str, Any] | None = None,
        extra_keys: Sequence[str] = (),
        override_existing: bool = True,
    ) -> None:
        path = Path(filename)
        if not path.name.endswith(SUFFIX):
            path = path / SUFFIX if path.is_dir() else Path(f"{path}.{SUFFIX}")
        self.path, self._columns = path.resolve(), ("r", "l", "t", *extra_keys)
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            if override_existing or not path.exists():
                top = f"#{json.dumps(dict(header or {}))}\n".encode()
                path.write_bytes(top + _as_csv([self._columns]))

    def write_row(self, epinfo: Mapping[str, Any]) -> None:
        """Add an episode. It is in the file at once."""
        self.write_rows([epinfo])

    def write_rows(self, episodes: Iterable[Mapping[str, Any]]) -> None:
        """Add several."""
        append(self.path, _as_csv([each.get(name) for name in self._columns] for each in episodes))

    def close(self) -> None:
        """Nothing is left open between rows."""


def _as_csv(rows: Iterable[Sequence[Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(map(_as_text, row) for row in rows)
    return text.getvalue().encode()


def _as_text(cell: Any) -> Any:
    """A spreadsheet would run a text that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(tuple("=+-@")) else cell


def header_of(spec: Any, t_start: float) -> dict[str, Any]:
    """The first line of a monitor's file."""
    return {"t_start": t_start, "env_id": str(getattr(spec, "id", None))}


def summary(
    reward: Any, length: Any, t_start: float, info: Mapping[str, Any], keywords: Sequence[str]
) -> dict[str, Any]:
    """What goes into the file, and into `info["episode"]`."""
    for name in keywords:
        if name not in info:
            problem = f"info_keywords asks for {name!r}, which an episode's last info lacks"
            raise EnvError(problem, detail=unknown("info key", name, map(str, info)))
    kept = {name: info[name] for name in keywords}
    return {"r": round(reward, 6), "l": length, "t": round(time.time() - t_start, 6), **kept}


class MonitorFiles:
    """A file for each copy of a compiled environment, which no `Monitor` can wrap."""

    def __init__(self, paths: Iterable[Path], spec: Any) -> None:
        self._t_start, self._latest = time.time(), 0.0
        self._writers = [ResultsWriter(path, header_of(spec, self._t_start)) for path in paths]

    def write(self, episodes: Iterable[tuple[int, float, int]]) -> None:
        """Add episodes, each as its copy, return and length. Their times keep their order."""
        rows = collections.defaultdict(list)
        self._latest = max(self._latest, time.time() - self._t_start)
        for env, reward, length in episodes:
            self._latest = round(self._latest + 1e-6, 6)
            rows[env].append({"r": round(reward, 6), "l": length, "t": self._latest})
        for env, own in rows.items():
            self._writers[env].write_rows(own)


def get_monitor_files(path: PathLike) -> list[str]:
    """The monitors' files in a folder."""
    return sorted(map(str, Path(path).glob(f"*{SUFFIX}")))


class Monitor(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Reports each episode's return, length and time in `info["episode"]`, and in a file.

    Args:
        env: One environment.
        filename: A folder, or a name to which `.monitor.csv` is added. None writes no file.
        allow_early_resets: Whether an episode may be abandoned.
        reset_keywords: Arguments of `reset` to keep with each episode.
        info_keywords: Keys of an episode's last info to keep with it.
        override_existing: Start the file anew, rather than adding to it.
    """

    EXT = SUFFIX

    def __init__(
        self,
        env: gymnasium.Env[Any, Any],
        filename: PathLike | None = None,
        allow_early_resets: bool = True,
        reset_keywords: Sequence[str] = (),
        info_keywords: Sequence[str] = (),
        override_existing: bool = True,
    ) -> None:
        if not isinstance(env, gymnasium.Env):
            raise SettingError(
                f"Monitor wraps one Gymnasium environment, not {type(env).__name__}. "
                "For a VecEnv, use VecMonitor."
            )
        super().__init__(env)
        self.allow_early_resets = allow_early_resets
        self.reset_keywords = checked("reset_keywords", reset_keywords, checks.names)
        self.info_keywords = checked("info_keywords", info_keywords, checks.names)
        self.t_start, self.total_steps, self.needs_reset = time.time(), 0, True
        self.rewards: list[float] = []
        self.episode_returns: list[float] = []
        self.episode_lengths: list[int] = []
        self.episode_times: list[float] = []
        self.current_reset_info: dict[str, Any] = {}
        self.results_writer = None
        if filename is not None:
            header = header_of(env.unwrapped.spec, self.t_start)
            columns = self.reset_keywords + self.info_keywords
            self.results_writer = ResultsWriter(filename, header, columns, override_existing)

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        if not (self.allow_early_resets or self.needs_reset):
            raise EnvError("reset came in mid-episode, and Monitor has allow_early_resets=False")
        if missing := [name for name in self.reset_keywords if kwargs.get(name) is None]:
            raise EnvError(f"reset was not given {missing[0]!r}, which is in reset_keywords")
        self.current_reset_info = {name: kwargs[name] for name in self.reset_keywords}
        self.rewards, self.needs_reset = [], False
        return self.env.reset(**kwargs)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        if self.needs_reset:
            raise EnvError("step came outside an episode", detail="Call reset() first.")
        observation, reward, terminated, truncated, info = self._scored_step(action)
        self.total_steps += 1
        if terminated or truncated:
            self.needs_reset, total, length = True, sum(self.rewards), len(self.rewards)
            episode = summary(total, length, self.t_start, info, self.info_keywords)
            self.episode_returns.append(total)
            self.episode_lengths.append(length)
            self.episode_times.append(episode["t"])
            info = {**info, "episode": episode | self.current_reset_info}
            if self.results_writer is not None:
                self.results_writer.write_row(info["episode"])
        return observation, reward, terminated, truncated, info

    def _scored_step(self, action: Any) -> Any:
        result = self.env.step(action)
        self.rewards.append(read_scalar("reward", result[1]))
        return result

    def get_total_steps(self) -> int:
        """Of all episodes, finished or not."""
        return self.total_steps

    def get_episode_rewards(self) -> list[float]:
        """The return of each finished episode."""
        return self.episode_returns

    def get_episode_lengths(self) -> list[int]:
        """The steps of each."""
        return self.episode_lengths

    def get_episode_times(self) -> list[float]:
        """When each ended, in seconds since this was made."""
        return self.episode_times


class ScoreMonitor(Monitor):
    """For an id that we prepare, such as an Atari game: it adds up the rewards from beneath."""

    def __init__(self, env: gymnasium.Env[Any, Any], *args: Any, **kwargs: Any) -> None:
        super().__init__(env, *args, **kwargs)
        self._tap = RewardTap.beneath(env)

    def _scored_step(self, action: Any) -> Any:
        if self._tap is None:
            return super()._scored_step(action)
        result = self._tap.call(self.env.step, action)
        self.rewards.append(float(self._tap.take(result[1])))
        return result
