"""A memory that is learned from replay: its batches, and what it can learn."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces

import rollwright as rw
from tests.instruments import same_bits

SMALL = {"net_arch": [16], "lstm_hidden_size": 8}


class Cue(rw.envs.CompiledEnv):
    """The first observation shows a sign, and the last action earns the product of the two."""

    observation_space = spaces.Box(-1, 1, (2,))

    def __init__(self, is_discrete):
        self.action_space = spaces.Discrete(2) if is_discrete else spaces.Box(-1, 1, ())
        self.is_discrete = is_discrete

    def initial(self, key):
        return jnp.int32(0), jnp.sign(jax.random.normal(key))

    def advance(self, state, action, key):
        count, cue = state
        answer = 2.0 * action - 1 if self.is_discrete else action
        return rw.envs.Outcome((count + 1, cue), cue * answer * (count == 2), count == 2)

    def observe(self, state):
        count, cue = state
        return jnp.array([cue * (count == 0), count / 3])


@pytest.mark.optimised
@pytest.mark.parametrize(
    ("name", "is_discrete"), [("DQN", True), pytest.param("SAC", False, marks=pytest.mark.long)]
)
def test_it_learns_to_repeat_a_cue_that_it_no_longer_sees(name, is_discrete):
    own = {"target_update_interval": 100, "train_freq": 1} if is_discrete else {"ent_coef": 0.02}
    settings = {"batch_size": 32, "learning_rate": 5e-3, "policy_kwargs": SMALL, "seed": 0, **own}
    model = getattr(rw, name)("MlpGruPolicy", Cue(is_discrete), buffer_size=3000, **settings)
    assert rw.evaluate(model.learn(2500), episodes=20, seed=0).mean > 0.8  # without memory, 0


class Ragged(rw.envs.CompiledEnv):
    """Episodes of any length, whose observations are random."""

    observation_space, action_space = spaces.Box(-9, 9, (2,)), spaces.Discrete(3, start=5)
    max_episode_steps = 11

    def initial(self, key):
        return jax.random.normal(key, (2,))

    def advance(self, state, action, key):
        return rw.envs.Outcome(self.initial(key), state[0], state[1] > 1)

    def observe(self, state):
        return state


class Reporting(rw.learners.DQN):
    """Learns nothing, and reports the features of a batch."""

    def update(self, networks, state, batch, key, progress):
        encoder, rows = networks.q.encoder, batch.observation.current

        def total(observations):
            history = eqx.tree_at(lambda each: each.observations, batch.observation, observations)
            return encoder(history).sum()

        slopes = jnp.abs(jax.grad(total)(batch.observation.observations)).sum((1, 2))
        return rw.Update(
            networks,
            state,
            {
                "now": encoder(batch.observation),
                "later": encoder(batch.next_observation),
                "as_acted": encoder(rw.networks.Recalled(rows, batch.extras["memory"])),
                "successors": batch.next_observation.current,
                "drawn": batch.slot,
                "weights": batch.weight,
                "slopes": slopes,
            },
        )


@pytest.fixture(scope="module")
def reported():
    sizes = {"sequence_length": 4, "burn_in": 3, "n_steps": 2, "batch_size": 20_000}
    learner = Reporting(policy="MlpLstmPolicy", policy_kwargs=SMALL, learning_starts=96, **sizes)
    model = rw.Agent(learner, Ragged(), n_envs=2, seed=0).learn(104)
    return model, model.last_samples(), model.replay_buffer.transitions()


def test_a_rows_features_are_those_that_it_was_acted_on_with(reported):
    _, seen, rows = reported
    assert rows.terminated.any()
    np.testing.assert_allclose(seen["now"], seen["as_acted"], atol=1e-5)


def test_its_successor_is_remembered_n_steps_on_within_its_episode(reported):
    model, seen, rows = reported
    slots, first = np.unique(seen["drawn"], return_index=True)
    last = np.where(rows.ended[slots] | (slots + 2 >= len(rows.reward)), slots, slots + 2)
    np.testing.assert_array_equal(seen["successors"][first], rows.next_observation[last])
    encoder, before = model.networks.q.encoder, rows.extras["memory"][last]
    _, state = encoder.step(rw.networks.Recalled(rows.observation[last], before))
    memory = np.c_[np.eye(3, dtype=np.float32)[rows.action[last] - 5], state]
    wanted = encoder(rw.networks.Recalled(rows.next_observation[last], memory))
    np.testing.assert_allclose(seen["later"][first], wanted, atol=1e-5)


def test_every_row_is_real_and_as_likely_as_any_other(reported):
    _, seen, rows = reported
    counts = np.bincount(seen["drawn"])
    assert len(counts) == len(rows.reward)
    np.testing.assert_allclose(counts, counts.mean(), rtol=0.5)  # weighted by length, 4 to 1
    assert set(seen["weights"]) == {1}


def test_any_two_neighbours_may_share_a_sequence(reported):
    _, seen, rows = reported
    pieces = seen["drawn"].reshape(-1, 4)
    joined = {*pieces[:, :-1][np.diff(pieces) == 2]}
    assert joined == {*np.flatnonzero(~rows.ended[:-2])}


def test_a_replay_without_its_memory_is_refused_until_it_is_copied(reported):
    model = rw.DQN("MlpGruPolicy", Ragged(), buffer_size=200)
    with pytest.raises(rw.RollwrightError, match="do not hold this policy's memory"):
        model.replay_buffer = reported[0].replay_buffer
    model.replay_buffer.extend(reported[0].replay_buffer)
    assert model.replay_buffer.transitions().extras["memory"].shape == (104, 3 + 64)


def test_no_gradient_reaches_the_burn_in(reported):
    assert (reported[1]["slopes"] > 0).tolist() == [False] * 3 + [True] * 4 + [False] * 2


def test_it_starts_from_demonstrations_resumes_exactly_and_exports():
    shown = rw.collect("random", "Pendulum-v1", steps=20, seed=0)
    settings = {"batch_size": 8, "buffer_size": 50, "learning_starts": 0, "policy_kwargs": SMALL}
    noise = {"name": "ornstein-uhlenbeck", "sigma": 0.1}
    whole, halted = (
        rw.TD3(
            "MlpGruPolicy",
            "Pendulum-v1",
            demonstrations=shown,
            action_noise=noise,
            seed=0,
            **settings,
        )
        for _ in range(2)
    )
    halted.learn(40, rw.callbacks.StopAtStep(17)).save("half", replay=True)
    assert same_bits(rw.load("half").resume(), whole.learn(40))
    whole.replay_buffer.extend(shown)

    observation = shown.observations[:1]
    _, state = whole.predict(observation)
    q, anew = (whole.policy.q_values(observation, [[0.0]], each) for each in (state, None))
    assert (q != anew).all()
    rw.export(whole, "policy.onnx")
    inputs = {"observation": observation, "state": state, "episode_start": np.array([False])}
    action, _ = onnxruntime.InferenceSession("policy.onnx").run(None, inputs)
    np.testing.assert_allclose(action, whole.predict(observation, state)[0], atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"burn_in": 2}, "burn_in needs a recurrent policy"),
        ({"policy_kwargs": SMALL}, "lstm_hidden_size needs a recurrent policy"),
        ({"policy": "MlpGruPolicy", "include_newest": True}, "learned from sequences"),
        ({"policy": "MlpGruPolicy", "replay": "decisions"}, "needs every step"),
    ],
)
def test_what_it_would_ignore_is_refused(settings, message):
    with pytest.raises(rw.RollwrightError, match=message):
        rw.make_agent("dqn", "CartPole-v1", **settings)
