"""What `load` and assignments cannot honour is refused."""

import equinox as eqx
import jax.numpy as jnp
import optax
import pytest

import rollwright as rw
from tests.instruments import small, small_ppo


@pytest.mark.parametrize(
    ("make", "same", "other"),
    [
        (
            lambda: small_ppo("Pendulum-v1"),
            {"policy_kwargs": {"log_std_init": 0}},
            {"policy_kwargs": {"log_std_init": -1}},
        ),
        (lambda: small("Rainbow", "CartPole-v1"), {"noisy_std": 0.5}, {"noisy_std": 0.1}),
        (lambda: small("SAC", "Pendulum-v1"), {"ent_coef": "auto"}, {"ent_coef": "auto_0.1"}),
    ],
)
def test_load_refuses_another_start_for_parameters_that_it_takes_from_the_file(make, same, other):
    make().save("agent")
    assert rw.load("agent", **same).num_timesteps == 0
    with pytest.raises(rw.RollwrightError, match="only sets where new parameters start"):
        rw.load("agent", **other)


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: small("Rainbow", "CartPole-v1"), "max_v"),
        (lambda: rw.skills.Chain("rollwright/ObjectPushing-v0"), "max_frames"),
    ],
)
def test_what_is_fixed_cannot_be_assigned(make, name):
    with pytest.raises(rw.RollwrightError, match=f"{name} is fixed"):
        setattr(make(), name, 20_000)


def test_the_humanoid_preset_has_the_authors_deviations():
    starts = {"ratio_rollback": -1.34657, "kl2clip": -1.34657, "kl": -0.5, "ratio": 0}
    for objective, start in {**starts, "kl_klrollback_constant_withratio": -0.5}.items():
        settings = rw.preset("ppo", "mujoco-humanoid", objective=objective) | {"n_envs": 1}
        model = rw.PPO("MlpPolicy", "Pendulum-v1", **settings)
        assert model.get_parameters()["networks.head.noise.log_std"] == pytest.approx(start)
        assert objective != "kl2clip" or model.objective.kl_range == 0.03


class Plain:
    def __init__(self, space, key):
        self.layer = eqx.nn.Linear(4, 4, key=key)

    def __call__(self, observation):
        return self.layer(observation)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"policy_kwargs": {"optimizer_class": jnp.sin}}, "sin must give an Optax optimiser"),
        ({"policy_kwargs": {"optimizer_class": lambda: 0}}, "optimizer_class <lambda> raised"),
        ({"policy_kwargs": {"activation_fn": eqx.nn.PReLU}}, "not a class or .*: PReLU"),
        ({"policy_kwargs": {"activation_fn": eqx.nn.PReLU()}}, "a layer with weights: PReLU"),
        ({"policy_kwargs": {"features_extractor_class": Plain}}, "Plain must subclass equinox"),
        ({"policy_kwargs": {"activation_fn": jnp.sum}}, "activation_fn must keep the shape"),
        ({"learning_rate": lambda a, b: 0}, "learning_rate must be a function of the remaining"),
    ],
)
def test_a_function_of_the_wrong_kind_is_named(settings, message):
    with pytest.raises(rw.RollwrightError, match=message):
        small_ppo(**settings).learn(1)


def test_an_optimizer_names_what_it_cannot_take():
    weights = jnp.zeros(2)
    for options in ({"optimizer": optax.adam(0.1)}, {"learning_rate": optax.constant_schedule(1)}):
        with pytest.raises(rw.RollwrightError, match="uncalled, and a number"):
            rw.learners.Optimizer(weights, **options)
    optimizer = rw.learners.Optimizer(weights)
    for loss in (lambda weights, _: weights.sum(), lambda weights, _: (weights, {})):
        with pytest.raises(rw.RollwrightError, match="a scalar and a dictionary"):
            optimizer.once(loss, optimizer.initial_state(), None)
