"""SB3's preparation of Atari games, step for step. Worker processes import this without JAX."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, SupportsFloat

import gymnasium
import numpy as np

import rollwright
from rollwright.envs import values
from rollwright.errors import SettingError, SpaceError, import_extra
from rollwright.settings import checks
from rollwright.settings.declaration import checked
from rollwright.storage.atomic import PathLike

if TYPE_CHECKING:
    from rollwright.envs.vec_env import VecEnv

Env = gymnasium.Env[Any, Any]
Reset = tuple[Any, dict[str, Any]]
Step = tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]

_NOOP, _FIRE, _AFTER_FIRE = 0, 1, 2


def _meanings(env: Any) -> list[str]:
    if not hasattr(env.unwrapped, "get_action_meanings"):
        raise SettingError(f"This wrapper is for Atari games, not {type(env.unwrapped).__name__}.")
    return list(env.unwrapped.get_action_meanings())


class StickyActionEnv(gymnasium.Wrapper[Any, Any, Any, Any]):
    """By this chance, takes the previous action in place of the given one (Machado et al. 2018)."""

    def __init__(self, env: Env, action_repeat_probability: float) -> None:
        super().__init__(env)
        chance = checked(
            "action_repeat_probability", action_repeat_probability, checks.number(0, 1)
        )
        self.action_repeat_probability, self._previous = chance, _NOOP

    def reset(self, **kwargs: Any) -> Reset:
        self._previous = _NOOP
        return self.env.reset(**kwargs)

    def step(self, action: Any) -> Step:
        sticks = self.np_random.random() < self.action_repeat_probability
        self._previous = self._previous if sticks else action
        return self.env.step(self._previous)


class NoopResetEnv(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Starts each game with 1 to `noop_max` steps of doing nothing."""

    def __init__(self, env: Env, noop_max: int = 30) -> None:
        super().__init__(env)
        self.noop_max = checked("noop_max", noop_max, checks.count())

    def reset(self, **kwargs: Any) -> Reset:
        observation, info = self.env.reset(**kwargs)
        for _ in range(self.unwrapped.np_random.integers(1, self.noop_max + 1)):
            observation, _, *endings, info = self.env.step(_NOOP)
            if any(endings):
                observation, info = self.env.reset(**kwargs)
        return observation, info


class FireResetEnv(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Starts the games that wait for FIRE."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        if _meanings(env)[_FIRE : _FIRE + 1] != ["FIRE"]:
            raise SettingError("FireResetEnv is for games whose second action is FIRE.")

    def reset(self, **kwargs: Any) -> Reset:
        self.env.reset(**kwargs)
        for action in (_FIRE, _AFTER_FIRE):
            observation, _, *endings, _ = self.env.step(action)
            if any(endings):
                self.env.reset(**kwargs)
        return observation, {}


class EpisodicLifeEnv(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Ends an episode at each lost life, but starts a new game only when the last is lost."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self.lives, self.was_real_done = 0, True

    def _count_lives(self) -> int:
        game: Any = self.unwrapped
        return int(game.ale.lives())

    def reset(self, **kwargs: Any) -> Reset:
        is_over = self.was_real_done
        if not is_over:
            observation, _, *endings, info = self.env.step(_NOOP)
            is_over = any(endings)
        if is_over:
            observation, info = self.env.reset(**kwargs)
        self.lives = self._count_lives()
        return observation, info

    def step(self, action: Any) -> Step:
        observation, reward, terminated, truncated, info = self.env.step(action)
        before, self.lives = self.lives, self._count_lives()
        self.was_real_done = terminated or truncated
        return observation, reward, terminated or 0 < self.lives < before, truncated, info


class MaxAndSkipEnv(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Repeats each action `skip` times, and shows the brighter of the last two screens."""

    def __init__(self, env: Env, skip: int = 4) -> None:
        super().__init__(env)
        self._skip, space = checked("skip", skip, checks.count()), env.observation_space
        self._screens = np.zeros((2, *(space.shape or ())), space.dtype)

    def step(self, action: Any) -> Step:
        total = 0.0
        for left in reversed(range(self._skip)):
            screen, reward, terminated, truncated, info = self.env.step(action)
            total += float(reward)
            if left < len(self._screens):
                self._screens[left] = screen
            if terminated or truncated:
                break
        return np.maximum(*self._screens), total, terminated, truncated, info


class ClipRewardEnv(gymnasium.RewardWrapper[Any, Any]):
    """Gives each reward's sign."""

    def reward(self, reward: SupportsFloat) -> float:
        return float(np.sign(float(reward)))


class WarpFrame(gymnasium.ObservationWrapper[Any, Any, Any]):
    """Makes colour frames grey, and of this size, with one channel last."""

    def __init__(self, env: Env, width: int = 84, height: int = 84) -> None:
        super().__init__(env)
        if (env.observation_space.shape or ())[2:] != (3,):
            raise SpaceError(f"WarpFrame needs colour frames, not {env.observation_space}.")
        import_extra("cv2", "WarpFrame", "atari")
        self.width = checked("width", width, values.SIDE)
        self.height = checked("height", height, values.SIDE)
        dtype: Any = env.observation_space.dtype
        self.observation_space = gymnasium.spaces.Box(0, 255, (self.height, self.width, 1), dtype)

    def observation(self, observation: Any) -> Any:
        cv2 = import_extra("cv2", "WarpFrame", "atari")
        grey = cv2.cvtColor(observation, cv2.COLOR_RGB2GRAY)
        return cv2.resize(grey, (self.width, self.height), interpolation=cv2.INTER_AREA)[..., None]


class AtariWrapper(gymnasium.Wrapper[Any, Any, Any, Any]):
    """All of the wrappers above, as in Mnih et al. (2015). A 0 or a False leaves one out."""

    def __init__(
        self,
        env: Env,
        noop_max: int = 30,
        frame_skip: int = 4,
        screen_size: int = 84,
        terminal_on_life_loss: bool = True,
        clip_reward: bool = True,
        action_repeat_probability: float = 0.0,
    ) -> None:
        has_fire = "FIRE" in _meanings(env)
        env = StickyActionEnv(env, action_repeat_probability) if action_repeat_probability else env
        env = NoopResetEnv(env, noop_max) if noop_max else env
        env = MaxAndSkipEnv(env, frame_skip) if frame_skip not in (0, 1) else env
        env = EpisodicLifeEnv(env) if terminal_on_life_loss else env
        env = WarpFrame(FireResetEnv(env) if has_fire else env, screen_size, screen_size)
        super().__init__(ClipRewardEnv(env) if clip_reward else env)


def make_atari_env(
    env_id: Any,
    n_envs: int = 1,
    seed: int | None = None,
    start_index: int = 0,
    monitor_dir: PathLike | None = None,
    wrapper_kwargs: Mapping[str, Any] | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    vec_env_cls: type | None = None,
    vec_env_kwargs: Mapping[str, Any] | None = None,
    monitor_kwargs: Mapping[str, Any] | None = None,
) -> "VecEnv":
    """`make_vec_env`, with `AtariWrapper` around each game. Its frames are not yet stacked."""
    return rollwright.make_vec_env(
        *(env_id, n_envs, seed, start_index, monitor_dir),
        wrapper_class=AtariWrapper,
        env_kwargs=env_kwargs,
        vec_env_cls=vec_env_cls,
        vec_env_kwargs=vec_env_kwargs,
        monitor_kwargs=monitor_kwargs,
        wrapper_kwargs=wrapper_kwargs,
    )
