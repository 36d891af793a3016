import gymnasium as gym
import jax
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import batch_space, iterate

import rollwright as rw
from tests.instruments import small_ppo
from tests.probes import FewLegal, FewLegalByMethod, Strict, assert_exactly_in

LARGEST = np.finfo(np.float32).max
SPACES = {
    "offset": spaces.Discrete(3, start=-1),
    "float64": spaces.Box(-0.1, 0.3, (2, 2), np.float64),
    "scalar": spaces.Box(-1, 1, (), np.float16),
    "integers": spaces.Box(-2, 3, (2,), np.int16),
    "grid": spaces.MultiDiscrete([[2, 3], [4, 1]], np.int32, start=[[5, -1], [0, 2]]),
    "nested": spaces.Dict(
        [
            ("z", spaces.Tuple([spaces.Discrete(19, start=2), spaces.MultiBinary([2, 3])])),
            (
                "a",
                spaces.Dict(
                    flags=spaces.Box(0, 1, (2,), bool), bytes=spaces.Box(0, 255, (3,), np.uint8)
                ),
            ),
            ("free", spaces.Box(-np.inf, np.inf, (2,))),
        ]
    ),
}


@pytest.mark.parametrize("space", SPACES.values(), ids=SPACES)
def test_any_space_serves_as_observation_and_action(space):
    env = Strict(space, space)
    small_ppo(env, normalize=True, objective="kl2clip").learn(64, rw.callbacks.StopAtStep(40)).save(
        "model"
    )
    model = rw.load("model", env).resume()
    assert (len(env.actions), model.observation_space, model.action_space) == (64, space, space)

    bare, batch = rw.load("model"), batch_space(space, 3)
    assert bare.action_space == space
    observations = batch.sample()
    actions, _ = bare.predict(observations, deterministic=True)
    for index, observation in enumerate(iterate(batch, observations)):
        action, _ = bare.predict(observation, deterministic=True)
        assert_exactly_in(space, action)
        jax.tree.map(
            lambda one, all_, i=index: np.testing.assert_allclose(
                np.float64(one), all_[i], atol=1e-3
            ),
            action,
            actions,
        )


def test_offsets_hold_and_every_action_is_reachable():
    env = Strict(spaces.Discrete(19, start=2), spaces.Discrete(3, start=-1))
    model = small_ppo(env).learn(64)
    assert set(env.actions) == set(model.predict(np.full(99, 20))[0]) == {-1, 0, 1}


@pytest.mark.parametrize("bound", [np.inf, LARGEST])
def test_unbounded_actions_train(bound):
    env = Strict(spaces.Box(0, 1, (1,)), spaces.Box(-bound, bound, (2,)))
    small_ppo(env).learn(64)
    assert 0.5 < np.std(env.actions) < 2


@pytest.mark.long
def test_blackjack_learns_to_stick_high_and_hit_low():
    settings = {"n_envs": 8, "n_steps": 128, "batch_size": 256, "learning_rate": 1e-3}
    model = rw.PPO("MlpPolicy", "Blackjack-v1", seed=0, **settings).learn(20_000)
    assert model.predict((20, 10, 0), deterministic=True)[0] == 0
    assert model.predict(([20, 8], [10, 10], [0, 0]), deterministic=True)[0].tolist() == [0, 1]


@pytest.mark.parametrize(
    "space",
    [spaces.Text(5), spaces.Sequence(spaces.Discrete(2)), spaces.OneOf([spaces.Discrete(2)])],
)
def test_other_spaces_are_refused_by_name(space):
    with pytest.raises(
        rw.RollwrightError, match=rf"action\['x'\] is a {type(space).__name__} space"
    ):
        small_ppo(Strict(spaces.Discrete(2), spaces.Dict(x=space)))


@pytest.mark.parametrize(
    "env", [FewLegal, FewLegalByMethod, lambda: gym.Wrapper(FewLegalByMethod())]
)
def test_only_legal_actions_are_taken_in_training_and_evaluation(env):
    model = small_ppo(env, n_envs=2).learn(96)  # the environment raises at an illegal action
    assert rw.evaluate(model, episodes=4).mean == rw.evaluate(model, deterministic=False).mean == 4
    masks = np.eye(1400, dtype=bool)[[7, 1399]]
    assert model.predict([[0], [0]], action_masks=masks)[0].tolist() == [7, 1399]
    assert model.predict([0], action_masks=masks[0], deterministic=True)[0] == 7


def test_an_empty_mask_is_an_error():
    with pytest.raises(rw.RollwrightError, match=r"mask is empty.* in environment 0 at step 0"):
        small_ppo(FewLegal(0)).learn(1)
    with pytest.raises(rw.RollwrightError, match="mask is empty"):
        small_ppo().predict(np.zeros(4), action_masks=[False, False])


@pytest.mark.parametrize(
    "mask",
    [
        [0, 0, 1, 0, 1, 1, 0, 0],
        {
            "pick": np.array([0, 0, 1]),
            "dials": (np.array([0, 1]), np.array([1, 0, 0])),
            "push": None,
        },
    ],
)
def test_masks_of_several_parts_are_flat_or_nested(mask):
    actions = spaces.Dict(
        [
            ("pick", spaces.Discrete(3, start=1)),
            ("push", spaces.Box(0, 1)),
            ("dials", spaces.MultiDiscrete([2, 3])),
        ]
    )
    model = small_ppo(Strict(spaces.Discrete(2), actions))
    for _ in range(10):
        action, _ = model.predict(0, action_masks=mask)
        assert (action["pick"], action["dials"].tolist()) == (3, [1, 0])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            {"observation": np.zeros(5)},
            r"observation has shape \(5,\), but should have shape \(4,\)",
        ),
        ({"observation": (np.zeros(4), {})}, "observation is ragged"),
        ({"observation": [0, 0, np.nan, 0]}, "observation is NaN"),
        ({"observation": np.zeros(4), "action_masks": [1, 1, 1]}, "has 3 entries, but Discrete"),
        ({"observation": np.zeros(4), "state": np.zeros(3)}, "state must be None"),
    ],
)
def test_predict_refuses_what_does_not_fit(arguments, message):
    with pytest.raises(rw.RollwrightError, match=message):
        small_ppo().predict(**arguments)


def test_predict_carries_memory_and_forgets_it_at_an_episode_start():
    model = rw.RecurrentPPO("MlpLstmPolicy", "Pendulum-v1", policy_kwargs={"lstm_hidden_size": 8})
    assert (model.n_steps, model.batch_size) == (128, 128)
    observations = np.ones((2, 3))
    first, state = model.predict(observations, deterministic=True)
    second, _ = model.predict(observations, state, [True, False], deterministic=True)
    assert (second == first).ravel().tolist() == [True, False]
    assert model.predict(observations, deterministic=True)[0].tolist() == first.tolist()
