import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import rollwright as rw
from rollwright.cli.main import main
from tests.probes import Counter


class Paying(rw.envs.CompiledEnv):
    """Shows the step, and pays the task's wage for each of two."""

    observation_space, action_space = spaces.Box(0, 9, (1,)), spaces.Discrete(2, start=3)
    max_episode_steps = 2

    def __init__(self, wage):
        self.wage = jnp.asarray(wage, jnp.float32)

    def initial(self, key):
        return 0

    def advance(self, state, action, key):
        return rw.envs.Outcome(state + 1, self.wage)

    def observe(self, state):
        return jnp.array([state])


def by_key(key):
    return Paying(jax.random.uniform(key))


def by_seed(seed):
    return Paying(np.random.default_rng(seed).random())


def rl2(tasks, **changes):
    network = {"net_arch": [], "lstm_hidden_size": 4}
    settings = {"n_envs": 2, "n_steps": 8, "batch_size": 16, "n_epochs": 1, "seed": 0, **changes}
    return rw.RL2("MlpGruPolicy", tasks, episodes_per_trial=3, policy_kwargs=network, **settings)


@pytest.mark.parametrize(("tasks", "backend"), [(by_key, "compiled"), (by_seed, "gymnasium")])
def test_task_and_memory_span_a_trial_and_the_policy_sees_what_came_before(tasks, backend):
    rows, model = [], rl2(tasks)
    model.learn(48, lambda scope, _: rows.append(jax.tree.map(lambda a: a[0], scope["transition"])))
    trials = jax.tree.map(lambda *steps: np.reshape(steps, (4, 6, -1)), *rows)
    assert model.backend == backend
    assert (trials.observation["observation"].ravel() == [0, 1] * 12).all()
    assert (trials.terminated.ravel() == [0, 0, 0, 0, 0, 1] * 4).all()
    assert (trials.reward == trials.reward[:, :1]).all()
    assert len(set(trials.reward.ravel())) == 4
    assert (trials.extras["memory"].any(-1) == [0, 1, 1, 1, 1, 1]).all()
    before = np.concatenate(
        [trials.action == [3, 4], trials.reward, np.tile(np.c_[[0, 1] * 3], (4, 1, 1))], -1
    )
    np.testing.assert_allclose(trials.observation["feedback"][:, 1:], before[:, :-1])
    assert not trials.observation["feedback"][:, 0].any()
    result = rw.evaluate(model, Paying(0.25), 2)
    assert (result.mean, result.info["last_return"].tolist()) == (1.5, [0.5, 0.5])


def test_predict_builds_the_same_input_as_a_trial():
    model, state, whole = rl2(by_key), None, None
    env = model.get_env()
    seen, reward, done, start = env.reset(), None, False, True
    for step in range(1, 9):
        action, whole = model.predict(seen, whole, start, True)
        _, state = model.predict(seen["observation"], state, start, True, reward=reward, done=done)
        np.testing.assert_allclose(state["memory"], whole, 1e-6)
        (seen, reward, start, _), done = env.step(action), step % 2 == 0
    with pytest.raises(rw.RollwrightError, match="reward="):
        model.predict(seen["observation"], state)


def test_the_command_line_rebuilds_a_family_from_its_id(capsys):
    flags = "--steps 160 --n-envs 8 --batch-size 80 --eval-every 0 --out run"
    main(["train", "rl2", "rollwright/Bandit-v0", "--env-kwargs", "{arms: 3}", *flags.split()])
    model = rw.load("run/model.zip")
    result = rw.evaluate(model, episodes=2000, deterministic=False)
    assert (model.action_space.n, set(result.lengths)) == (3, {10})
    assert result.mean == pytest.approx(5, abs=0.2)


@pytest.mark.parametrize(
    ("tasks", "message"),
    [
        (lambda seed: rw.envs.Bandit(arms=2 + seed % 2), r"task 1's action space is Discrete\(3\)"),
        ([Counter, "CartPole-v1"], "task 1's observation space"),
        ("CartPole-v1", "one task, not a family"),
        (gym.make("CartPole-v1"), "one task, not a family"),
        (lambda key: 1 / 0, "raised ZeroDivisionError"),
        (lambda seed: None, "must be an environment"),
    ],
)
def test_tasks_that_do_not_fit_are_refused(tasks, message):
    for make in (rl2, lambda tasks: rw.Reptile("MlpPolicy", tasks)):
        with pytest.raises(rw.RollwrightError, match=message):
            make(tasks)


def test_a_policy_without_memory_is_refused():
    with pytest.raises(rw.RollwrightError, match="MlpGruPolicy"):
        rw.RL2("MlpPolicy", by_key)
