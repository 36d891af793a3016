"""Compiled probes, and ways to see what an agent does."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

import rollwright as rw
from rollwright.compilation.sharing import Bound
from rollwright.settings.hyperparameters import Hyperparameters, with_row


class CompiledCounter(rw.envs.CompiledEnv):
    """`probes.Counter`, compiled. From step `poison_at` of an episode, one field is NaN."""

    observation_space = spaces.Box(0, 1000, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, length=3, timeout=False, poison=None, poison_at=20):
        self.length, self.poison, self.poison_at = length, poison, poison_at
        self.max_episode_steps = length if timeout else None

    def initial(self, key, start=0):
        return start

    def advance(self, state, action, key):
        count = state + 1
        terminated = (count >= self.length) & (self.max_episode_steps is None)
        info = {"cost": 10.0 * count, "is_success": self.length == 3}
        return rw.envs.Outcome(count, self.spoil("reward", count, 1.0), terminated, info=info)

    def observe(self, state):
        return self.spoil("observation", state, state[None])

    def legal_actions(self, state):
        return jnp.full(2, state < self.poison_at) if self.poison == "mask" else None

    def spoil(self, field, count, value):
        return jnp.where((count >= self.poison_at) & (field == self.poison), jnp.nan, value)


class Recorder(rw.Learner):
    """Always takes the first action, and reports the rollout that `update` was given."""

    def init(self, observation_space, action_space, key):
        return jnp.zeros(action_space.shape), None

    def act(self, networks, situation, key):
        return rw.Decision(networks)

    def update(self, networks, state, rollout, key, progress):
        fields = rollout._asdict()
        return rw.Update(networks, state, {**fields.pop("extras"), **fields, "progress": progress})


def samples(model):
    """The per-sample arrays of the latest update."""
    return model.last_samples()


def recorded(env, n_steps, **settings):
    """The first rollout of `env`, as a learner sees it."""
    return samples(rw.Agent(Recorder(n_steps=n_steps), env, seed=0, **settings).learn(1))


class Rows(rw.sinks.Sink):
    """Keeps the log."""

    def __init__(self):
        self.rows, self.episodes = [], []

    def write(self, step, values):
        self.rows.append(dict(values))

    def write_episodes(self, episodes):
        self.episodes += episodes

    def column(self, key):
        return [row[key] for row in self.rows if key in row]

    def steps_with(self, key):
        return [row["time/total_timesteps"] for row in self.rows if key in row]


def logged(model, steps, **arguments):
    """Train, and return the log."""
    rows = Rows()
    model.learn(steps, sinks=[rows], **arguments)
    return rows


@contextlib.contextmanager
def compiling():
    """The names of the programs that are compiled, or read from the cache, within the block."""
    names = []

    def listen(event, seconds, fun_name=None, **details):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        jax.jit(lambda: 0)()
        assert names.pop() == "jit(<lambda>)", "JAX has renamed the event"
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@contextlib.contextmanager
def program_text(name):
    """A list that gets XLA's text of the first program of this name that is called."""
    texts, call = [], Bound.__call__

    def reading(bound, *arguments):
        if bound._shared.function.__name__ == name and not texts:
            leaves, structure = jax.tree.flatten(arguments)
            trace = bound._find(structure, leaves)
            texts.append(trace.program.run.lower(*leaves, *trace.words).compile().as_text())
        return call(bound, *arguments)

    with mock.patch.object(Bound, "__call__", reading):
        yield texts


def run_module(module, *arguments, cwd=None, **variables):
    """What one of the tests' modules prints, in a process with these environment variables."""
    search_path = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(search_path), **variables}
    command = [sys.executable, "-m", module, *arguments]
    return subprocess.check_output(command, cwd=cwd, env=environment, text=True)


def small_ppo(env="CartPole-v1", **changes):
    """Many tests use these shapes, so that they share one compiled program."""
    n_envs = {"n_envs": 4} if isinstance(env, str) else {}
    settings = {"n_steps": 16, "batch_size": 32, "n_epochs": 2, "seed": 0, **n_envs, **changes}
    return rw.PPO(settings.pop("policy", "MlpPolicy"), env, **settings)


def same_bits(first, second):
    ours, theirs = first.get_parameters(), second.get_parameters()
    return ours.keys() == theirs.keys() and all(np.array_equal(ours[k], theirs[k]) for k in ours)


def small(algorithm, env, **changes):
    """A small agent that learns from replay."""
    settings = {"buffer_size": 200, "batch_size": 16, "learning_starts": 20, "seed": 0, **changes}
    settings["policy_kwargs"] = {"net_arch": [16], **changes.get("policy_kwargs", {})}
    return getattr(rw, algorithm)(settings.pop("policy", "MlpPolicy"), env, **settings)


def stepped(model, batch, method="update", **numbers):
    """What one gradient step on this batch gives, under other hyperparameters if any."""
    engine = model._engine
    return _step(
        engine.functions.learner,
        method,
        Hyperparameters(engine.learner.replace(**numbers)).at(np.ones(1))[0],
        model.networks,
        engine.state.learner,
        batch,
    )


@eqx.filter_jit
def _step(learner, method, numbers, *arguments):
    return getattr(with_row(learner, numbers), method)(*arguments, jax.random.key(0), 0.0)
