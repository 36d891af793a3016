"""The rest of HyPE's training loop, against answers worked out by hand."""

import csv
from pathlib import Path

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import rollwright as rw
from tests.skills.test_chain import Slider


class Script(gymnasium.Env):
    """Its observation is the step's number. It pays what `rewards` say, and masks as `holds` do."""

    observation_space, action_space = spaces.Box(0, 99, (1,)), spaces.Discrete(2)

    def __init__(self, rewards=(0,) * 16, holds=None):
        self.rewards, self.holds = rewards, holds

    def reset(self, *, seed=None, options=None):
        self.age = 0
        return self._seen()

    def step(self, action):
        self.age += 1
        seen, info = self._seen()
        return seen, self.rewards[self.age - 1], False, self.age == len(self.rewards), info

    def _seen(self):
        mask = (
            {} if self.holds is None else {"action_mask": np.int8([1, self.age not in self.holds])}
        )
        return np.float32([self.age]), mask


def with_output(model, name, biases):
    """The same output for every observation."""
    parameters = model.get_parameters()
    weight, bias = (
        next(k for k in parameters if k.endswith(f"{name}.{e}")) for e in ("weight", "bias")
    )
    model.set_parameters(
        {weight: 0 * parameters[weight], bias: np.float32(biases)}, exact_match=False
    )
    return model


@pytest.mark.parametrize(("behaviour", "chance"), [("softmax", 0.7), ("argmax", 0.9)])
def test_boltzmann_behaviour_mixes_q_with_epsilon(behaviour, chance):
    epsilon = {"exploration_initial_eps": 0.2, "exploration_final_eps": 0.2}
    learner = rw.skills.BoltzmannDQN(behaviour=behaviour, learning_starts=0, **epsilon)
    found = learner.probabilities(jnp.log(np.array([1, 3])), 0.2)
    np.testing.assert_allclose(found, [1 - chance, chance], 1e-6)
    assert learner.probabilities(jnp.zeros(3), 0.2, np.array([True, False, True]))[1] == 0
    model = with_output(rw.Agent(learner, Script(), seed=0), "q.stream.layers.1", np.log([1, 3]))
    assert model.predict(np.zeros((4000, 1)))[0].mean() == pytest.approx(chance, abs=0.025)


def logged(model, steps, key):
    model.learn(steps, sinks=[rw.sinks.CSV("log.csv")], log_every=8)
    with Path("log.csv").open() as file:
        return [float(row[key]) for row in csv.DictReader(file)]


def test_epsilon_decays_geometrically_by_updates_down_to_its_floor():
    learner = rw.skills.BoltzmannDQN(
        decay_every=2, exploration_final_eps=0.75, learning_starts=0, train_freq=8, batch_size=4
    )
    rates = logged(rw.Agent(learner, Script(), seed=0), 64, "rollout/exploration_rate")
    np.testing.assert_allclose(rates, [1, 1, 0.9, 0.9, 0.81, 0.81, 0.75, 0.75], 1e-6)


def test_ppo_draws_from_mu_and_divides_by_it():
    settings = {"n_steps": 8, "batch_size": 8, "n_epochs": 1, "learning_rate": 0.0}
    learner = rw.skills.EpsilonPPO(epsilon=0.2, decay_every=1, decay=0.5, **settings)
    model = with_output(rw.Agent(learner, Script(), seed=0), "head.logits", np.log([1, 3]))
    assert model.predict(np.zeros((4000, 1)))[0].mean() == pytest.approx(0.7, abs=0.025)
    np.testing.assert_allclose(logged(model, 16, "rollout/exploration_rate"), [0.2, 0.1], 1e-6)
    chances = np.where(model.last_rollout().action, 0.725, 0.275)
    np.testing.assert_allclose(np.exp(model.last_samples()["log_probs"]), chances, 1e-5)
    model.save("agent.zip")
    assert rw.load("agent.zip", learner=rw.skills.EpsilonPPO).networks.updates == 2


def test_sparsity_costs_only_the_active_units_and_lowers_them():
    of_means = rw.skills.Sparsity(coef=1).of_means
    value, slope = jax.value_and_grad(of_means)(jnp.array([0.2]))
    assert (value, slope[0]) == pytest.approx((0.19315, 2.5), 1e-4)
    value, slope = jax.value_and_grad(of_means)(jnp.array([0.1, 0.0, -0.5]))
    assert (value, *slope) == (0, 0, 0, 0)

    def most_active(coef):
        loss = rw.skills.Sparsity(coef=coef)
        model = rw.DQN("MlpPolicy", Script(), extra_loss=loss, learning_rate=1e-2, seed=0).learn(
            400
        )
        return model.networks.q.last_hidden(np.arange(16.0)[:, None]).mean(0).max()

    assert most_active(10.0) < 0.15 < most_active(0.0)


def test_novelty_pays_less_for_each_earlier_visit():
    class Seen(rw.learners.PPO):
        def update(self, networks, state, rollout, key, progress):
            return rw.Update(networks, state, {"rewards": rollout.reward})

    novelty = rw.skills.Novelty(key=None, cell=4)
    model = rw.Agent(Seen(n_steps=5, batch_size=5), Script((0,) * 5), reward_fn=novelty)
    visits = [model.learn(5).last_samples()["rewards"][:, 0] for _ in range(2)]
    np.testing.assert_allclose(visits, 0.01 / np.array([[1, 2, 3, 1, 2], [4, 5, 6, 3, 4]]), 1e-6)
    with pytest.raises(rw.RollwrightError, match="parent_position"):
        rw.PPO("MlpPolicy", Script(), reward_fn=rw.skills.Novelty())


def test_the_trace_queue_keeps_the_steps_up_to_rewards_and_clones_them():
    rewards = [step in (1, 5, 12) for step in range(14)]
    settings = {"n_steps": 16, "batch_size": 16, "trace_len": 3, "vf_coef": 0.0}

    class OnlyTraces(rw.skills.TracePPO):
        def policy_loss(self, sample):
            return jnp.float32(0), {}

    model = rw.Agent(
        OnlyTraces(**settings, learning_rate=1e-2, trace_size=12), Script(rewards), seed=0
    )
    before, ring = model.networks, model.learn(16)._engine.state.learner.ring
    kept = [0, 1, 3, 4, 5, 10, 11, 12, 0, 1]  # the last of which reach back over no reset
    assert ring.observations[: ring.size, 0].tolist() == kept
    rows = jax.tree.map(lambda column: column[: len(kept)], ring[:3])
    loss = model.get_learner().trace_loss
    assert loss(model.networks, *rows) < loss(before, *rows)
    sure = with_output(model, "head.logits", np.log([1, 3])).networks
    smoothed = -(0.995 * np.log(0.75) + 0.005 * np.log(0.25))
    assert loss(sure, rows[0], np.ones(10, int), rows[2]) == pytest.approx(smoothed, 1e-5)
    assert model.learn(16)._engine.state.learner.ring.size == 12


def test_a_held_option_is_one_row_of_replay():
    game = Script([1, 2, 4, 8, 16, 32], holds=(1, 2, 4))
    model = rw.DQN("MlpPolicy", game, replay="decisions", gamma=0.5, train_freq=6).learn(6)
    batch = model.replay_buffer.sample(64)
    columns = batch.observation[:, 0], batch.reward, batch.discount, batch.next_observation[:, 0]
    assert set(zip(*(each.tolist() for each in columns), strict=True)) == {
        (0, 1 + 2 / 2 + 4 / 4, 1 / 8, 3),
        (3, 8 + 16 / 2, 1 / 4, 5),
        (5, 32, 1 / 2, 6),
    }
    with pytest.raises(rw.RollwrightError, match="needs action masks"):
        rw.DQN("MlpPolicy", Script(), replay="decisions").learn(8)
    with pytest.raises(rw.RollwrightError, match="Reservoir does not keep"):
        rw.DQN("MlpPolicy", game, replay=["decisions", "reservoir"])


def test_evolution_retests_plays_whole_episodes_and_resumes_exactly():
    def agent(**settings):
        return rw.skills.CMAES(lambda: Script((1,) * 7), population=2, rollout_frames=3, **settings)

    def frames(agent, total):
        counts = [0]
        agent.learn(total, lambda agent: counts.append(agent.num_timesteps))
        return np.diff(counts).tolist()

    assert frames(agent(retests=2, retest_every=2), 100) == [12, 12, 18, 18, 24]
    assert frames(agent(episodes_after=0.25), 48) == [6, 6, 14, 14, 8]

    whole = rw.skills.CMAES(Slider, rollout_frames=10, seed=1).learn(600)
    first = rw.skills.CMAES(Slider, rollout_frames=10, seed=1)
    first.learn(600, lambda agent: agent.num_timesteps < 300).save("half.zip")
    resumed = rw.load("half.zip", Slider).resume()
    assert resumed.fitnesses == whole.fitnesses
    np.testing.assert_equal(resumed.get_parameters(), whole.get_parameters())
