import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from scipy.special import softmax

import rollwright as rw
from rollwright.maths.returns import retrace
from rollwright.settings.offpac import OffPACSettings
from tests.instruments import CompiledCounter, logged, same_bits, samples, small, stepped
from tests.probes import FewLegal

# Two states and three actions. Action 2 in state 1 ends the episode.
NEXT = np.array([[0, 1, 1], [0, 1, 0]])
REWARD = np.array([[0.0, 1, -1], [2, 0, 3]])
DISCOUNT = np.array([[0.8, 0.8, 0.8], [0.8, 0.8, 0]])
POLICY = np.array([[0.1, 0.7, 0.2], [0.6, 0.1, 0.3]])
_FOLLOWS = np.eye(2)[NEXT.ravel()][:, :, None] * POLICY
EXACT = np.linalg.solve(
    np.eye(6) - DISCOUNT.reshape(6, 1) * _FOLLOWS.reshape(6, 6), REWARD.ravel()
).reshape(2, 3)


class Table(rw.envs.CompiledEnv):
    observation_space, action_space = spaces.Discrete(2), spaces.Discrete(3, start=-1)
    max_episode_steps = 7

    def initial(self, key):
        return 0

    def advance(self, state, action, key):
        after, reward, discount = (
            jnp.asarray(t)[state, action + 1] for t in (NEXT, REWARD, DISCOUNT)
        )
        return rw.envs.Outcome(after, reward, discount == 0)

    def observe(self, state):
        return state


def test_retrace_contracts_to_the_exact_values_under_another_behaviour():
    behaviour = np.array([[0.6, 0.1, 0.3], [0.2, 0.5, 0.3]])
    first, *actions = np.array(list(itertools.product(range(2), *[range(3)] * 3))).T
    states = list(itertools.accumulate(actions, lambda s, a: NEXT[s, a], initial=first))
    pairs = np.array(states[:-1]), np.array(actions)
    chances, q = behaviour[pairs][1:].prod(0), np.zeros((2, 3))
    for _ in range(40):
        values, ratios = (POLICY * q).sum(1)[states[1:]], (POLICY / behaviour)[pairs]
        rows = REWARD[pairs], DISCOUNT[pairs], q[pairs], values, ratios, ratios > 0
        q = (chances * np.array(jax.jit(retrace)(*rows))[0]).reshape(2, 3, -1).sum(-1)
    np.testing.assert_allclose(q, EXACT, 1e-5)


def test_retrace_cuts_its_traces_and_stops_at_padding():
    columns = [1.0, 2, 4, 99], [0.5] * 4, [0.0, 1, 2, 99], [3.0, 6, 8, 99], [9, 0.5, 7, 1]
    found = jax.jit(retrace)(*np.array(columns)[..., None], np.c_[[True, True, True, False]])
    last = 4 + 0.5 * 8
    middle = 2 + 0.5 * (6 + 1 * (last - 2))
    np.testing.assert_allclose(found[:3, 0], [1 + 0.5 * (3 + 0.5 * (middle - 1)), middle, last])


def tabular(**changes):
    """Linear in one-hot states, with `POLICY` as the policy and a uniform behaviour."""
    settings = {"train_freq": 4, "n_envs": 4, "gamma": 0.8, "policy_loss": "kl", **changes}
    model = small("OffPAC", Table(), policy_kwargs={"net_arch": []}, **settings)
    arrays = {name: 0 * array for name, array in model.get_parameters().items()}
    model.set_parameters(arrays | {"networks.live.base.head.logits.weight": np.log(POLICY)})
    return model


@pytest.mark.parametrize(
    "settings",
    [{}, {"replay": "reservoir", "clear_replay": False, "value_head": True}],
    ids=["in order", "reservoir and value head"],
)
def test_the_critic_learns_the_exact_values_from_a_uniform_behaviour(settings):
    frozen = {"critic_rounds": 10**6, "behaviour_tau": 0, "learning_rate": "lin_0.03"}
    model = tabular(**frozen, **settings).learn(24_000)
    np.testing.assert_allclose(model.networks.live(np.arange(2)).q, EXACT, atol=0.05)


def test_behaviour_probabilities_are_those_that_acted():
    model = tabular(
        learning_starts=160,
        buffer_size=4000,
        gradient_steps=0,
        exploration_initial_eps=0.3,
        exploration_final_eps=0.3,
    )
    sure = {"networks.behaviour.base.head.logits.bias": [99, 0, 0]}
    model.set_parameters(sure, exact_match=False)
    rows = model.learn(4000).replay_buffer.transitions()
    np.testing.assert_allclose(rows.extras["probability"][:160], 1 / 3, 1e-6)
    greedy = rows.action[160:] == -1
    np.testing.assert_allclose(rows.extras["probability"][160:], np.where(greedy, 0.8, 0.1), 1e-5)
    assert greedy.reshape(-1, 4).all(1).mean() == pytest.approx(0.8**4, abs=0.05)  # a coin each
    assert model.predict([0, 1], deterministic=True)[0].tolist() == [0, -1]  # from π, not π_b


def test_the_default_warm_up_is_a_tenth_of_a_short_run():
    model = tabular(learning_starts=OffPACSettings.defaults()["learning_starts"])
    assert logged(model, 160, log_every=16).steps_with("train/loss")[0] == 32


def trajectories(padding):
    weight = np.float32([[1, 1], [1, 0]])
    reward = np.float32([[1, -2], [3, padding]])
    states, actions, never = np.int32([[0, 1], [1, 0]]), np.int32([[0, 1], [-1, 0]]), weight < 0
    extras = {"probability": np.float32([[0.5, 0.25], [0.8, 1]])}
    return rw.Batch(states, actions, reward, states, never, never, extras, 0 * weight, weight, None)


def test_losses_average_real_steps_and_include_the_regularisers():
    model = tabular(policy_loss="gradient")
    metrics = stepped(model, trajectories(1e6), ent_coef=0.3, logit_coef=0.2).metrics
    probs, rewards, rows = np.array([0.7, 0.3, 0.6]), np.array([1, -2, 3]), POLICY[[0, 1, 1]]
    policy_loss = -np.mean(probs / [0.5, 0.25, 0.8] * rewards * np.log(probs))
    entropy, norm = (
        -(rows * np.log(rows)).sum(1).mean(),
        np.linalg.norm(np.log(rows), axis=1).mean(),
    )
    total = policy_loss + 0.5 * np.mean(rewards**2) - 0.3 * entropy + 0.2 * norm
    assert (metrics["policy_loss"], metrics["loss"]) == pytest.approx((policy_loss, total), 1e-5)


@pytest.mark.parametrize("loss", ["kl", "earth_mover", "mse"])
def test_logit_targets_move_probabilities_with_the_advantage(loss):
    update = stepped(tabular(policy_loss=loss, critic_rounds=0), trajectories(0))
    moved = softmax(update.networks.live.base.head.logits.weight, 1) - POLICY
    assert moved[0, 1] > 0 > moved[1, 2]
    assert moved[1, 0] > 0
    assert update.metrics["towards_target"] == 1


def test_rounds_alternate_and_whole_copies_lag():
    network = {"net_arch": [8, {"pi": [4], "vf": [4]}], "optimizer_class": "adam"}
    settings = {"target_update_interval": 2, "behaviour_update_interval": 4, "tau": 1}
    model = small(
        "OffPAC", Table(), train_freq=4, policy_loss="mse", policy_kwargs=network, **settings
    )
    model.learn(96, rw.callbacks.StopAtStep(20))
    parts = ("live.q_head", "live.base.head", "target.base.shared", "behaviour.base.shared", "eps")
    changes, sizes = [], []
    for step in range(24, 48, 4):
        before = model.get_parameters()
        after = model.resume(rw.callbacks.StopAtStep(step)).get_parameters()
        moved = " ".join(name for name in before if np.abs(after[name] - before[name]).max() > 0)
        changes.append("".join(str(int(part in moved)) for part in parts))
        sizes.append(len(model.replay_buffer))
    assert changes == ["10000", "10100", "01000", "10111", "10000", "01100"]
    assert sizes == [24, 28, 32, 0, 4, 8]
    assert model.networks.epsilon == pytest.approx(0.5 - 0.49 * 36 / 48)


@pytest.mark.parametrize(
    ("settings", "lengths"),
    [({"train_freq": (2, "episode"), "n_steps": 8}, {5}), ({"train_freq": 3}, {3, 2})],
)
def test_a_trajectory_is_an_episode_or_a_piece_of_one(settings, lengths):
    class Seeing(rw.ReplayLearner):
        learns_from_trajectories = True

        def init(self, observation_space, action_space, key):
            return None, None

        def act(self, networks, situation, key):
            return rw.Decision(0)

        def update(self, networks, state, batch, key, progress):
            return rw.Update(None, None, {"seen": batch.observation[..., 0], "w": batch.weight})

    learner = Seeing(**{"n_steps": 3, "batch_size": 4096, "learning_starts": 58, **settings})
    found = samples(rw.Agent(learner, CompiledCounter(5), n_envs=2, seed=0).learn(60))
    real = found["w"] > 0
    assert set(real.sum(0)) == lengths
    assert (np.diff(found["seen"], axis=0)[real[1:]] == 1).all()
    shares = np.bincount(found["seen"][real].astype(int), found["w"][real]) / found["w"].sum()
    np.testing.assert_allclose(shares, 0.2, atol=0.015)


def test_masks_hold_on_the_host_with_many_actions():
    model = small("OffPAC", FewLegal, train_freq=(2, "episode"), n_steps=4, policy_loss="kl")
    assert np.isfinite(logged(model, 64).column("train/policy_loss")).all()
    assert rw.evaluate(model, episodes=3, deterministic=False).mean == 4


@pytest.mark.filterwarnings("error:The replay is empty")
@pytest.mark.parametrize("stop", [1616, 1700])  # the first is just after the replay is cleared
def test_resume_has_the_same_bits(stop):
    whole = tabular().learn(2000)
    tabular().learn(2000, rw.callbacks.StopAtStep(stop)).save("half", replay=True)
    assert same_bits(rw.load("half", Table()).resume(), whole)


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("Pendulum-v1", {}, "Discrete actions.*SAC"),
        ("CartPole-v1", {"policy_loss": "earthmover"}, "Did you mean 'earth_mover'"),
        ("CartPole-v1", {"critic_rounds": 3}, "needs a policy_loss"),
        ("CartPole-v1", {"replay": "reservoir"}, "clear_replay=False"),
        ("CartPole-v1", {"include_newest": True}, "samples trajectories"),
    ],
)
def test_what_makes_no_sense_is_refused(env, settings, message):
    with pytest.raises(rw.RollwrightError, match=message):
        rw.OffPAC("MlpPolicy", env, **settings)
