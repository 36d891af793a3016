"""Normalisation and dropout, and state that gradients do not train."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import optax
import pytest
import torch
from sb3_contrib.common.torch_layers import BatchRenorm1d

import rollwright as rw
from rollwright.networks import (
    BatchNorm,
    BatchRenorm,
    Dropout,
    LayerNorm,
    with_batch_statistics,
    with_dropout,
)
from tests.instruments import same_bits, small, small_ppo, stepped

KEY = jax.random.key(0)
ROWS = np.random.default_rng(0).normal([5, 0, -1], [1, 9, 0.1], (4, 16, 3)).astype(np.float32)
ONES = np.ones(16, np.float32)
BATCH = rw.Batch(
    ROWS[0], ROWS[1, :, 2:], ONES, ROWS[2], ONES < 0, ONES < 0, {}, ONES / 2, ONES, None
)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (LayerNorm(3), torch.nn.LayerNorm(3)),
        (BatchNorm(3), torch.nn.BatchNorm1d(3)),
        (
            BatchRenorm(3, momentum=0.3, warmup_steps=1),
            BatchRenorm1d(3, momentum=0.3, warmup_steps=1),
        ),
    ],
)
def test_a_layer_matches_pytorchs_in_training_and_afterwards(ours, theirs):
    @eqx.filter_jit
    @functools.partial(jax.grad, has_aux=True)
    def train(rows, layer):
        outputs, layer = with_batch_statistics(lambda layer: layer(rows), layer)
        return jnp.sin(outputs).sum(), (outputs, layer)

    for rows in ROWS:
        gradient, (outputs, ours) = train(rows, ours)
        inputs = torch.tensor(rows, requires_grad=True)
        wanted = theirs(inputs)
        wanted.sin().sum().backward()
        np.testing.assert_allclose(outputs, wanted.detach(), atol=2e-5)
        np.testing.assert_allclose(gradient, inputs.grad, atol=2e-4)
    np.testing.assert_allclose(
        ours(ROWS[0]), theirs.eval()(torch.tensor(ROWS[0])).detach(), atol=2e-5
    )


def test_dropout_is_off_until_asked_for_and_each_layer_has_its_own_mask():
    layers, ones = (Dropout(0.25), Dropout(0.25)), np.ones(4000, np.float32)
    assert np.array_equal(layers[0](ones), ones)
    first, second = (np.array(layer(ones)) for layer in with_dropout(layers, KEY))
    np.testing.assert_allclose(np.unique(first), [0, 4 / 3])
    assert (first == 0).mean() == pytest.approx(0.25, abs=0.03)
    assert (first + second == 0).mean() == pytest.approx(0.25**2, abs=0.02)


@pytest.mark.parametrize("optimizer", ["adamw", functools.partial(optax.adamw, weight_decay=0.5)])
def test_an_optimizer_leaves_untrained_state_to_the_loss(optimizer):
    def ignoring(layer, rows):
        return (layer(rows) ** 2).mean(), {}

    def tracking(layer, rows):
        outputs, layer = with_batch_statistics(lambda layer: layer(rows), layer)
        return (outputs**2).mean(), {}, layer

    @jax.jit
    def run(layer, rows):
        steps = rw.learners.Optimizer(layer, optimizer, learning_rate=0.1)
        state = steps.initial_state()
        return (
            steps.once(ignoring, state, rows),
            steps.once(tracking, state, rows),
            steps.once(tracking, state, rows * jnp.nan),
            steps.epochs(tracking, state, rows, KEY, n_epochs=3, batch_size=16),
        )

    start = BatchNorm(3, momentum=0.5)
    (ignored, state, _), *rest = run(start, ROWS[0])
    once, skipped, thrice = (layer.running for layer, _, _ in rest)
    assert (ignored.scale != 1).all()
    assert sum(leaf.size for leaf in jax.tree.leaves(state)) == 1 + 2 * 6  # a count, and moments
    for running in (ignored.running, skipped):
        np.testing.assert_equal(*map(jax.tree.leaves, jax.device_get((running, start.running))))
    np.testing.assert_allclose(once.mean, ROWS[0].mean(0) / 2, 1e-5)
    np.testing.assert_allclose(thrice.mean, ROWS[0].mean(0) * 7 / 8, 1e-5)


class Encoder(eqx.Module):
    norm: BatchNorm
    dropout: Dropout

    def __init__(self, observation_space, *, key):
        self.norm, self.dropout = BatchNorm(observation_space.shape[0], momentum=0.5), Dropout(0.5)

    def __call__(self, observation):
        return self.dropout(self.norm(observation))


OWN = {"features_extractor_class": Encoder}


def test_an_encoder_for_one_observation_gets_the_batchs_statistics_and_a_mask_for_each_row():
    space = rw.envs.Pendulum().observation_space
    encoder = rw.networks.build_encoder(
        space, rw.networks.Initializer.from_key(KEY), policy_kwargs=OWN
    )
    train = eqx.filter_jit(lambda each: with_batch_statistics(lambda on: on(ROWS[0]), each))
    features, after = train(with_dropout(encoder, KEY))
    is_kept, standard = features != 0, (ROWS[0] - ROWS[0].mean(0)) / np.sqrt(ROWS[0].var(0) + 1e-5)
    assert len(np.unique(is_kept, axis=0)) > 4
    np.testing.assert_allclose(features, 2 * standard * is_kept, atol=1e-4)
    np.testing.assert_allclose(
        after.module.norm.running.variance, (1 + ROWS[0].var(0, ddof=1)) / 2, 1e-5
    )


def test_statistics_are_updated_by_their_own_part_followed_by_targets_and_resumed():
    def make():
        options = {**OWN, "optimizer_kwargs": {"weight_decay": 1.0}}
        return small("SAC", "Pendulum-v1", policy_kwargs=options, tau=0.25)

    after = stepped(make(), BATCH).networks
    for part, share in {"actor": 0.5, "critics": 0.5, "target_critics": 0.125}.items():
        running = getattr(after, part).encoder.module.norm.running
        np.testing.assert_allclose(running.mean, share * ROWS[0].mean(0), 1e-5)

    model = make().learn(30)
    model.save("agent", replay=True)
    loaded = rw.load("agent", policy_kwargs=OWN)
    assert loaded.networks.critics.encoder.module.norm.running.steps == 10
    assert same_bits(*(each.learn(10, reset_num_timesteps=False) for each in (model, loaded)))
    alone = [model.predict(row, deterministic=True)[0] for row in ROWS[0, :3]]
    rw.export(model, "policy.onnx")
    exported = onnxruntime.InferenceSession("policy.onnx").run(None, {"observation": ROWS[0]})[0]
    np.testing.assert_allclose(exported[:3], alone, atol=1e-4)


@pytest.mark.parametrize(("name", "env"), [("DQN", "CartPole-v1"), ("TD3", "Pendulum-v1")])
def test_dropout_changes_learning_but_not_acting(name, env):
    plain, dropping = (
        small(
            name,
            env,
            policy_kwargs={"net_arch": [16, 16], "layer_norm": True, "dropout_rate": rate},
        )
        for rate in (0, 0.5)
    )
    seen = np.random.default_rng(0).normal(size=(32, *plain.observation_space.shape))
    np.testing.assert_equal(*(each.predict(seen, deterministic=True) for each in (plain, dropping)))
    batch = BATCH._replace(observation=seen[:16], next_observation=seen[16:32])
    batch = batch._replace(action=np.zeros(16, np.int32)) if name == "DQN" else batch
    first, second = (stepped(each, batch).metrics["errors"] for each in (plain, dropping))
    assert not np.allclose(first, second)
    scales = [each for key, each in plain.get_parameters().items() if key.endswith(".scale")]
    assert len(scales) == (4 if name == "DQN" else 8)  # of the Q-networks or critics, with targets


def test_a_critics_hidden_layer_is_droqs():
    model = small("SAC", "Pendulum-v1", policy_kwargs={"layer_norm": True, "dropout_rate": 0.5})
    hidden = with_dropout(model.networks, KEY).critics.heads[0].hidden
    inputs, layer = np.c_[ROWS[0], ONES], hidden.layers[0]
    dropped = torch.tensor(np.array(hidden.dropouts[0](inputs @ layer.weight + layer.bias)))
    assert (dropped == 0).any()
    np.testing.assert_allclose(hidden(inputs), torch.layer_norm(dropped, [16]).relu(), atol=1e-5)


def test_ppo_acts_on_the_host_with_its_layer_norms():
    model = small_ppo(backend="gymnasium", policy_kwargs={"layer_norm": True, "net_arch": [8]})
    arrays = {name: 0 * array for name, array in model.get_parameters().items()}
    arrays["networks.actor.layer_norms.0.bias"] += 1
    arrays["networks.head.logits.weight"][:, 1] = 9
    model.set_parameters(arrays)
    assert np.all(model.learn(64).last_rollout().action == 1)


class Joint(rw.learners.SAC):
    """CrossQ's outline: one pass of the critics over both halves, and no targets."""

    def build_critics(self, builder, actor):
        return builder.critics(actor, 2, batch_norm=functools.partial(BatchRenorm, momentum=1.0))

    def critic_loss(self, networks, batch, target, key):
        next_action, _ = networks.actor(batch.next_observation).sample(key)
        seen = jnp.concatenate([batch.observation, batch.next_observation])
        actions = jnp.concatenate([networks.scale.to_unit(batch.action), next_action])
        now, ahead = jnp.split(networks.q(seen, actions), 2, 1)
        errors = now - batch.reward - batch.discount * jax.lax.stop_gradient(ahead.min(0))
        return (errors**2).mean(), {"errors": errors[0]}


def test_a_learners_own_loss_updates_the_statistics_of_the_rows_that_it_passes():
    model = rw.Agent(Joint(buffer_size=200, policy_kwargs={"net_arch": [16]}), "Pendulum-v1")
    first, last = stepped(model, BATCH).networks.critics.heads[1].hidden.batch_norms
    np.testing.assert_allclose(first.running.mean[:3], ROWS[[0, 2]].mean((0, 1)), 1e-5)
    assert (first.running.steps, last.running.steps) == (1, 1)  # the actor's step leaves them


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("PPO", {"dropout_rate": 0.1}, "dropout_rate is for agents that learn from a replay"),
        ("ARS", {"dropout_rate": 0.1}, "dropout_rate.*the very policy that acted"),
        ("A2C", OWN, "A2C cannot train a Dropout"),
        ("OffPAC", OWN, "OffPAC cannot train a Dropout"),
        ("PPO", {"layer_norm": True, "net_arch": []}, "layer_norm needs hidden layers"),
        ("DQN", {"dropout_rate": 0.1, "net_arch": []}, "dropout_rate needs hidden layers"),
        ("SAC", {"layer_norm": True, "net_arch": {"pi": [8]}}, "layer_norm needs hidden layers"),
        ("SAC", {"features_extractor_class": lambda _, key: eqx.nn.Dropout()}, "Use rw.networks"),
        ("SAC", {"dropout_rate": 1}, "dropout_rate must be"),
    ],
)
def test_what_would_be_ignored_or_wrong_is_refused(name, options, message):
    env = "Pendulum-v1" if name == "SAC" else "CartPole-v1"
    with pytest.raises(rw.RollwrightError, match=message):
        getattr(rw, name)("MlpPolicy", env, policy_kwargs=options)
