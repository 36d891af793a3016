"""The compiled suites, each with the real package, against its own stepping."""

import subprocess
import sys

import gymnasium
import imageio.v2 as imageio
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rollwright as rw
from rollwright import sb3
from rollwright.envs import vmap
from rollwright.envs.suites import brax, catalogue
from rollwright.errors import RollwrightError, SettingError, SpaceError
from tests.instruments import run_module
from tests.regimes.teams import LINEAR

long = pytest.mark.long
KEY = jax.random.key(3)
RAW = jax.random.key_data(KEY)


def same(ours, theirs):
    for one, other in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-5, atol=1e-6)


def played(env, action, steps):
    """The observation and the outcome of each step of one episode."""
    advance, state = jax.jit(env.advance), jax.jit(env.initial)(KEY)
    for _ in range(steps):
        outcome = advance(state, action, KEY)
        yield env.observe(state := outcome.state), outcome


@pytest.mark.parametrize(
    "env_id", ["brax/inverted_pendulum", pytest.param("playground/CartpoleBalance", marks=long)]
)
def test_physics_goes_as_in_the_suite(env_id):
    env = catalogue.make(env_id)
    theirs, step = jax.jit(brax._checkable(env.env).reset)(RAW), jax.jit(env.env.step)
    for seen, outcome in played(env, jnp.ones(1), 12):
        theirs = step(theirs, jnp.ones(1))
        same((seen, outcome.reward, outcome.terminated), (theirs.obs, theirs.reward, theirs.done))
    assert outcome.terminated == env_id.startswith("brax")
    assert env.max_episode_steps == 1000


@long
@pytest.mark.parametrize("env_id", ["brax/inverted_pendulum", "playground/CartpoleBalance"])
def test_physics_is_recorded(env_id):
    """In a process of its own, since MuJoCo chooses how to draw when it is imported."""
    rw.PPO("MlpPolicy", env_id, seed=0).save("agent")
    run_module("rollwright", "record", "agent.zip", "--out", "video.gif", "--max-steps", "8")
    assert np.std(imageio.mimread("video.gif")[-1]) > 1


def test_snake_goes_as_in_jumanji_but_its_limit_is_no_termination():
    env = catalogue.make("jumanji/Snake-v1", time_limit=2)
    (state, first), step = env.env.reset(RAW), jax.jit(env.env.step)
    action = jnp.int32(2 if state.head_position.row < 6 else 0)
    for seen, outcome in played(env, action, 2):
        state, theirs = step(state, action)
        same((seen["grid"], outcome.reward), (theirs.observation.grid, theirs.reward))
        same(env.legal_actions(outcome.state), theirs.observation.action_mask[None])
    assert (theirs.last(), theirs.discount, outcome.terminated) == (True, 0, False)
    assert env.max_episode_steps == 2
    rw.make_vec_env(lambda: env).set_attr("time_limit", 30)
    assert env.max_episode_steps == 30
    assert any(outcome.terminated for _, outcome in played(env, action, 12))  # at the wall
    assert first.observation.grid.shape == env.observation_space["grid"].shape
    assert env.draw(jax.device_get(outcome.state)).std() > 1


@long
def test_a_mask_over_combinations_makes_one_discrete_action():
    env = catalogue.make("jumanji/Minesweeper-v0")
    assert env.action_space.n == 100
    ((_, outcome),) = played(env, jnp.int32(23), 1)
    assert outcome.state[0].board[2, 3] >= 0
    assert np.flatnonzero(~env.legal_actions(outcome.state)).tolist() == [23]


@long
def test_craftax_goes_as_by_itself_but_its_limit_is_no_termination():
    env = catalogue.make("craftax/Craftax-Classic-Symbolic-v1", max_timesteps=3)
    _, state = jax.jit(env.env.reset)(RAW, env.params)
    for seen, outcome in played(env, jnp.int32(1), 3):
        theirs, state, reward, done, _ = env.env.step(RAW, state, 1, env.params)
        same((seen, outcome.reward), (theirs, reward))
    assert (done, outcome.terminated, env.max_episode_steps) == (True, False, 3)
    assert env.advance(outcome.state.replace(player_health=-9), 0, KEY).terminated


def test_players_take_turns_as_in_pgx():
    game = catalogue.make("pgx/tic_tac_toe")
    ours, theirs = game.initial(KEY), game.env.init(RAW)
    advance, step = jax.jit(game.advance), jax.jit(game.env.step)
    for square in (0, 3, 1, 4, 2):
        mover = int(theirs.current_player)
        same(game.observe(ours, mover), theirs.observation)
        same(game.legal_actions(ours, mover), theirs.legal_action_mask)
        assert game.legal_actions(ours, 1 - mover).sum() == 1
        outcome = advance(ours, tuple(square * (player == mover) for player in (0, 1)), KEY)
        ours, theirs = outcome.state, step(theirs, square)
        same((outcome.reward, outcome.terminated), (theirs.rewards, theirs.terminated))
    assert outcome.reward[mover] == 1


def test_particles_go_as_in_jaxmarl_but_their_limit_is_no_termination():
    game = catalogue.make("jaxmarl/MPE_simple_spread_v3", max_steps=2)
    (_, state), actions = game.env.reset(RAW), (1, 2, 3)
    ours, advance = game.initial(KEY), jax.jit(game.advance)
    for step in range(3):
        given = dict(zip(game.players, actions, strict=True))
        seen, state, rewards, dones, _ = game.env.step_env(RAW, state, given)
        ours, reward, terminated, truncated, _ = advance(ours, actions, KEY)
        same([game.observe(ours, player) for player in game.players], seen)
        same([*reward], rewards)
        assert (terminated, truncated, dones["__all__"]) == (False, step == 2, step == 2)
    assert game.draw(jax.device_get(ours)).std() > 1


@pytest.mark.parametrize("name", ["MPE_simple_v3", pytest.param("overcooked", marks=long)])
def test_a_changed_limit_reaches_jaxmarls_jitted_step_and_truncates(name):
    envs = rw.MAPPO("MlpPolicy", f"jaxmarl/{name}", env_kwargs={"max_steps": 6}).get_env()
    before = rw.collect("random", envs, episodes=1)
    envs.set_attr("max_steps", 2)
    after = rw.collect("random", envs, episodes=1)
    assert len(before.rewards) - len(after.rewards) == 4
    assert (after.truncations[-1], after.terminations[-1]) == (True, False)


@long
def test_smax_gives_its_masks_and_its_world_state():
    import jaxmarl  # noqa: PLC0415 - it is slow to import
    from jaxmarl.environments.smax import map_name_to_scenario  # noqa: PLC0415

    game = jaxmarl.make("HeuristicEnemySMAX", scenario=map_name_to_scenario("3m"), max_steps=4)
    model = rw.MAPPO("MlpPolicy", game, n_envs=2, n_steps=8, n_epochs=1, **LINEAR).learn(16)
    rollout = model.last_rollout()
    assert rollout.observation["global_state"].shape == (8, 2, game.state_size)
    assert not rollout.extras["action_mask"].all()
    assert (rollout.truncated.any(), rollout.terminated.any()) == (True, False)


# Reward 1 each step, and only a time limit


def waiting_in_brax():
    from brax import envs  # noqa: PLC0415

    class Waiting(envs.Env):
        observation_size, action_size, backend = 1, 1, "none"

        def reset(self, rng):
            return envs.State(None, jnp.ones(1), jnp.zeros(()), jnp.zeros(()), {})

        def step(self, state, action):
            return state.replace(reward=jnp.ones(()))

    return envs.training.wrap(Waiting(), episode_length=3)


def waiting_in_playground():
    from mujoco_playground import registry  # noqa: PLC0415

    env = registry.load("PendulumSwingup", config_overrides={"impl": "jax", "episode_length": 3})
    env._get_reward = lambda *_: jnp.ones(())
    return env


def waiting_in_jumanji():
    from jumanji.environments import Snake  # noqa: PLC0415

    class Waiting(Snake):
        def step(self, state, action):
            state, step = super().step(state, action)
            seen = step.observation._replace(step_count=jnp.int32(0))  # the last is never fitted
            return state, step.replace(reward=jnp.ones(()), observation=seen)

    return Waiting(6, 6, time_limit=3)  # too soon to be trapped


def waiting_in_craftax():
    env = catalogue.make("craftax/Craftax-Classic-Symbolic-v1", max_timesteps=3)
    step = env.env.step_env
    env.env.step_env = lambda *given: (*(done := step(*given))[:2], jnp.ones(()), *done[3:])
    return env


def waiting_in_jaxmarl():
    from jaxmarl.environments.mpe import SimpleSpreadMPE  # noqa: PLC0415

    class Waiting(SimpleSpreadMPE):
        def rewards(self, state):
            return dict.fromkeys(self.agents, jnp.ones(()))

    return Waiting(max_steps=2)


@pytest.mark.parametrize(
    "make",
    [
        waiting_in_brax,
        pytest.param(waiting_in_playground, marks=long),
        pytest.param(waiting_in_jumanji, marks=long),
        pytest.param(waiting_in_craftax, marks=long),
        pytest.param(waiting_in_jaxmarl, marks=long),
    ],
)
def test_the_value_of_an_endless_wage_is_that_of_all_its_steps(make):
    """Were the limit a termination, the mean value would be 2.2."""
    kind = rw.MAPPO if make is waiting_in_jaxmarl else rw.PPO
    sizes = {"n_envs": 8, "n_steps": 6, "batch_size": 48, "policy_kwargs": {"net_arch": [8]}}
    model = kind("MlpPolicy", make(), gamma=0.8, learning_rate="lin_0.02", seed=0, **sizes)
    values = model.learn(48 * 100).last_samples()["values"]
    assert values.mean() == pytest.approx(1 / (1 - 0.8), abs=0.1)


def test_privileged_observations_reach_the_critic_alone():
    from brax import envs  # noqa: PLC0415

    class Paid(envs.Env):
        observation_size, action_size, backend, wage = None, 1, "none", 1.0

        def reset(self, rng):
            seen = {"state": jnp.ones(1), "privileged_state": jnp.ones(2)}
            return envs.State(None, seen, jnp.zeros(()), jnp.zeros(()), {})

        def step(self, state, action):
            return state.replace(reward=jnp.float32(self.wage))

    model = rw.A2C("MultiInputPolicy", Paid(), **LINEAR)
    assert (model.networks.encoder.size, model.networks.critic_encoder.size) == (1, 3)
    assert model.predict({"state": [1.0]})[0].shape == (1,)
    for env in (gymnasium.Wrapper(brax.Brax(Paid())), sb3.VecNormalize(rw.make_vec_env(Paid))):
        assert rw.A2C("MultiInputPolicy", env, **LINEAR).networks.encoder.size == 1
    repeating = brax.Brax(envs.training.wrap(Paid(), episode_length=7, action_repeat=2))
    assert (repeating.max_episode_steps, next(played(repeating, 0, 1))[1].reward) == (4, 2)
    model.get_env().set_attr("wage", 3.0)
    assert (model.learn(5).last_rollout().reward == 3).all()
    with pytest.raises(SettingError, match="privileged=False"):
        rw.ARS("MlpPolicy", Paid())
    assert [*brax.Brax(Paid(), privileged=False).observation_space] == ["state"]


def test_costly_starts_are_made_a_few_at_a_time_with_the_same_result(monkeypatch):
    copies, keys = vmap.VmapEnv.of(rw.envs.CartPole()), jax.random.split(KEY, (2, 20))
    ended = jnp.arange(20) % 3 > 0
    outcome = rw.envs.Outcome(jax.jit(copies.start)(keys[0]), 0, ended, False)
    together = jax.jit(lambda: copies.renew(outcome, keys[1]))()
    monkeypatch.setattr(vmap, "_COSTLY_START", 0)
    same(jax.jit(lambda: copies.renew(outcome, keys[1]))(), together)
    assert ((together.observation != outcome.state.observation).all(1) == ended).all()


def test_mistakes_name_their_cause(monkeypatch):
    with pytest.raises(SettingError, match="Did you mean 'pgx/tic_tac_toe'"):
        rw.SelfPlay("MlpPolicy", "pgx/tic_tac_to")
    with pytest.raises(SpaceError, match="several players"):
        rw.PPO("MlpPolicy", "pgx/tic_tac_toe")
    monkeypatch.setitem(sys.modules, "craftax.craftax_env", None)
    with pytest.raises(RollwrightError, match=r"rollwright\[craftax\]"):
        rw.PPO("MlpPolicy", "craftax/Craftax-Symbolic-v1")


def test_loading_jaxmarl_prints_nothing_and_leaves_the_streams_alone():
    script = """
import contextlib, importlib, io, sys
from rollwright.envs.suites import jaxmarl
with contextlib.redirect_stderr(io.StringIO()) as notebook:
    jaxmarl.load(importlib.import_module)
    print(sys.stderr is notebook)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "True\n"
