"""What a researcher might have beside their runs. Tests copy it there as `mine.py`."""

from os import system  # noqa: F401 - which a run folder must not reach
from pathlib import Path

import equinox as eqx
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import optax

import rollwright as rw

WEIGHT = 0.5


class MedianSAC(rw.learners.SAC):
    def combine_critics(self, values):
        return jnp.median(values, axis=0)


class Hasty(rw.learners.PPO):
    learning_rate = 0.01


class Trusting(rw.learners.PPO):
    trust: float = 0.1


class Still(rw.Learner):
    """Its one parameter moves by `stride` for each of `repeats` in an update."""

    stride: float = 1.0
    repeats: int = 1
    unused: list = [1, 2]  # noqa: RUF012

    def init(self, observation_space, action_space, key):
        return jnp.zeros(()), None

    def act(self, networks, situation, key):
        return rw.Decision(jnp.int32(0))

    def update(self, networks, state, rollout, key, progress):
        metrics = {"reward": rollout.reward.mean(), "seen": rollout.observation.min()}
        return rw.Update(networks + self.stride * self.repeats, state, metrics)


class Counter(gymnasium.Env):
    """Pays `prize` at each of four steps, and shows a picture whose brightness is the count."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    observation_space = gymnasium.spaces.Box(0, 1000, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, prize=1.0, render_mode=None):
        self.prize, self.render_mode, self.count = prize, render_mode, 0

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.count += 1
        return np.float32([self.count]), self.prize, self.count == 4, False, {}

    def render(self):
        assert self.render_mode == "rgb_array"
        return np.full((16, 16, 3), 50 * self.count, np.uint8)


gymnasium.register("Counter-v0", Counter)


class Prizes(Counter):
    @staticmethod
    def sample_task(seed):
        Path("drawn").touch()
        return Counter(seed % 7)


class Short(gymnasium.Wrapper):
    """Ends episodes after two steps, multiplies rewards by `scale`, and turns pictures red."""

    def __init__(self, env, scale=10):
        super().__init__(env)
        self.scale = scale

    def step(self, action):
        observation, reward, *_, info = self.env.step(action)
        return observation, reward * self.scale, bool(observation[0] >= 2), False, info

    def render(self):
        return self.env.render() * np.uint8([1, 0, 0])


def objective(sample, width=1.0):
    return sample.ratio * sample.advantage - (sample.ratio - 1) ** 2 / width


def small_weights(networks, batch):
    return networks.distribution(batch.observation).entropy().mean(), {}


def weighted(transition):
    return WEIGHT * transition.reward


class Fading(rw.rewards.Reward):
    rate: float = 0.5

    def init(self, observation_space, action_space, key):
        return jnp.ones(())

    def reward(self, state, transition):
        return transition.reward + state * transition.observation[0]

    def observe(self, state, rollout):
        return state * self.rate, {}


class Waves(eqx.Module):
    linear: eqx.nn.Linear

    def __init__(self, observation_space, *, key, size=4):
        self.linear = eqx.nn.Linear(observation_space.shape[0], size, key=key)

    def __call__(self, observation):
        return jnp.sin(self.linear(observation))


def softer(x):
    return jnp.tanh(x / 2)


def momentum(learning_rate):
    return optax.sgd(learning_rate, 0.5)


def cosine(remaining, peak=1e-3):
    return peak * np.sin(remaining * np.pi / 2)


class Oldest(rw.replay.Sampler):
    def init(self, capacity):
        return None

    def draw(self, state, size, batch_size, key):
        slots = jax.random.randint(key, (batch_size,), 0, jnp.minimum(size, 5))
        return slots, jnp.ones(batch_size)


class Drift(rw.noise.ActionNoise):
    def draw(self, previous, normal):
        return previous + self.sigma * normal


class Brake(rw.disturbances.Disturbance):
    share: float = 0.5

    def size(self, env):
        return 1

    def apply(self, env, action, push):
        return action * (1 - self.share * abs(push))


class Tally(rw.callbacks.PeriodicCallback):
    """Notes its calls in a file. While the file `crash` exists, it fails at step `until`."""

    def __init__(self, every, until=None):
        super().__init__(every=every)
        self.until = until

    def _on_period(self):
        if self.num_timesteps == self.until and Path("crash").exists():
            raise KeyboardInterrupt
        with Path("tally.txt").open("a") as file:
            print(self.num_timesteps, file=file)
