"""The rows of docs/combinations.md: how to ask for each feature, and how to see its effect."""

import dataclasses
import functools
from collections.abc import Callable
from unittest import mock

import equinox as eqx
import jax
import numpy as np
from gymnasium import spaces

import rollwright as rw
from rollwright.training import executors
from tests.contract import subjects, world
from tests.instruments import same_bits

COMPILED, HOST, SHARED, SEQUENCES = RUNS = ("compiled", "host", "devices", "sequences")
"""Each subject trains in up to four ways, with many features at once. A memory that is learned
from replay has the last to itself, since it excludes hindsight."""
CNN_WIDTH = 8

FEATURES = {}


@dataclasses.dataclass(frozen=True)
class Feature:
    runs: tuple[str, ...]
    """Those that have it, if their actions are among the `actions` that it needs."""
    check: Callable
    settings: Callable
    form: dict
    actions: tuple[str, ...]


def feature(row, *runs, actions=(), form=None, by_subject=None, **settings):
    """Declare a row above its check. `form` is for the world, and `settings` for the agent."""

    def declare(check):
        FEATURES[row] = Feature(
            runs, check, by_subject or (lambda _: settings), form or {}, actions
        )
        return check

    return declare


DISCRETE, BOX, UNBOUNDED = "Discrete actions", "Box actions", "unbounded Box actions"
MIXED = "MultiDiscrete, MultiBinary and mixed actions"


@feature(MIXED, *RUNS, actions=["mixed"])
@feature(UNBOUNDED, *RUNS, actions=["unbounded", "mixed"])
@feature(BOX, *RUNS, actions=["box", "mixed"])
@feature(DISCRETE, *RUNS, actions=["discrete"])
def _every_part_of_the_action_varies_within_its_space(trial):
    for index in range(subjects.STEPS):
        action = jax.tree.map(lambda rows, index=index: rows[index], trial.actions)
        assert trial.run.subject.of_one(trial.model.action_space).contains(action)
    assert all(np.ptp(part, axis=0).any() for part in jax.tree.leaves(trial.actions))


@feature("action masks", *RUNS, actions=["discrete", "mixed"], form={"masks": True})
def _the_illegal_option_is_never_taken(trial):
    if isinstance(trial.actions, dict):
        assert set(trial.actions["a"][:, 0]) == {1, 2}
    else:
        assert set(trial.actions) == {0, 1}


@feature("Dict and Tuple observations", HOST, form={"observations": "nested"})
def _a_layer_that_learns_reads_every_leaf(trial):
    width = spaces.flatdim(trial.run.subject.of_one(trial.model.observation_space))
    width -= 36 * 36 - CNN_WIDTH if "images through a CNN" in trial.run.rows else 0
    assert any(width in array.shape for array in trial.moved("networks").values())


def _cnn(subject):
    options = {"features_extractor_kwargs": {"features_dim": CNN_WIDTH}}
    if subject.trains_as in ("DDPG", "TD3", "SAC", "TQC", "CrossQ", "RiskSAC", "AWAC", "IQL"):
        options["share_features_extractor"] = True  # one CNN compiles faster than two
    return {"policy": "CnnPolicy", "policy_kwargs": options}


@feature("images through a CNN", HOST, form={"observations": "nested"}, by_subject=_cnn)
def _filters_learn(trial):
    assert trial.moved("convolutions")


class Encoder(eqx.Module):
    own_scale: np.ndarray

    def __init__(self, space, *, key):
        self.own_scale = np.ones(spaces.flatdim(space), np.float32)

    def __call__(self, observation):
        return self.own_scale * jax.numpy.concatenate(jax.tree.leaves(observation))


@feature("your own encoder", COMPILED, policy_kwargs={"features_extractor_class": Encoder})
def _the_encoder_learns(trial):
    assert trial.moved("own_scale")


RECURRENT = "recurrent policies"


@feature(RECURRENT, COMPILED, SEQUENCES, policy="MlpGruPolicy")
def _a_core_learns_and_its_memory_is_carried(trial):
    assert trial.moved("encoder.core" if trial.run.subject.has_replay else "actor_core")
    assert any(rows.any() for name, rows in trial.steps.extras.items() if name.endswith("memory"))


_PRIVILEGED = {"critic_only": ["achieved_goal"]}


@feature("`critic_only`", COMPILED, form={"observations": "goals"}, policy_kwargs=_PRIVILEGED)
def _only_the_critics_encoder_has_the_key(trial):
    scales = trial.moved("own_scale").items()
    of_critic = {len(array) for name, array in scales if "critic" in name}
    if trial.run.subject.name == "MAPPO":  # its critic also reads both players' four numbers
        of_critic, scales = {size - 8 for size in of_critic}, [e for e in scales if len(e[1]) < 8]
    assert {len(array) + 1 for name, array in scales if "actor." in name} <= of_critic
    assert {len(array) for _, array in scales} | of_critic == {min(of_critic) - 1, *of_critic}


@feature("`use_sde`", *RUNS, actions=["box"], use_sde=True)
def _a_spread_is_learned_for_each_feature_and_action(trial):
    assert any(name.endswith("log_std") and a.ndim == 2 for name, a in trial.moved("").items())


_NOISE = {"name": "ornstein-uhlenbeck", "sigma": 0.5}


@feature("`action_noise`", COMPILED, actions=["box"], action_noise=_NOISE)
def _a_large_noise_drives_actions_to_their_bound(trial):
    pushed = trial.again(action_noise={**_NOISE, "mean": 1e4})
    assert (pushed.actions[-subjects.ROLLOUT :] == world.ACTIONS["box"].high).all()


@feature("`objective`", COMPILED, objective="adaptivekl")
def _the_penalty_adapts(trial):
    assert len(set(trial.logged("kl_penalty"))) > 1


@feature("`extra_loss`", *RUNS, extra_loss=subjects.spy)
def _the_loss_is_computed(trial):
    assert set(trial.logged("extra_loss")) == {subjects.EXTRA_LOSS}


def negated(transition):
    return -transition.reward


@feature("`reward_fn`", HOST, reward_fn=negated)
def _the_learner_sees_other_rewards_than_the_log(trial):
    if trial.has_spy:
        assert min(trial.logged("least_reward")) < 0 >= max(trial.logged("most_reward"))
    else:
        assert not same_bits(trial.again(reward_fn=None).model, trial.model)
    assert min(episode.reward for episode in trial.log.episodes) > 0


class Souring(rw.rewards.Reward):
    """The reward negated, and the more so the more steps it has seen and updates it has taken."""

    rate: float = 0.01

    def init(self, observation_space, action_space, key):
        return {"steps": np.zeros((), np.float32), "updates": np.zeros((), np.float32)}

    def reward(self, state, transition):
        return -transition.reward * (1 + self.rate * (state["steps"] + state["updates"]))

    def observe(self, state, rollout):
        steps = state["steps"] + rollout.reward.size
        return {**state, "steps": steps}, {"steps": steps}

    def update(self, state, batch, key):
        updates = state["updates"] + 1
        return {**state, "updates": updates}, {"updates": updates}


@feature("a `Reward` with a state", COMPILED, reward_fn=Souring())
def _its_state_is_carried_and_reaches_the_learner(trial):
    if trial.has_spy:
        _the_learner_sees_other_rewards_than_the_log(trial)
        assert trial.logged("reward_updates")[:3] == [1, 2, 3]
    rows = subjects.ROLLOUT * (1 + (trial.run.subject.name == "MAPPO"))
    assert trial.log.column("rollout/reward_steps")[:3] == [n * rows for n in (1, 2, 3)]
    assert not same_bits(trial.again(reward_fn=Souring(rate=0.0)).model, trial.model)


@feature("`record_info`", COMPILED, record_info=["cost"])
def _the_info_reaches_the_learner(trial):
    seen = trial.logged("cost") if trial.has_spy else trial.steps.extras["cost"]
    assert set(seen) == {world.COST}


@feature("`normalize`", COMPILED, form={"observations": "goals"}, normalize=True)
def _statistics_follow_the_observations(trial):
    means = [array for name, array in trial.moved("normalizer").items() if name.endswith("mean")]
    assert any(mean.shape == (2,) and np.allclose(mean, 2.5, atol=0.3) for mean in means)


@feature(
    "n-step returns",
    COMPILED,
    by_subject=lambda subject: {"n_steps": 2} if subject.has_replay else {"gae_lambda": 0.9},
)
def _targets_look_beyond_one_step(trial):
    if not trial.run.subject.has_replay:
        assert not same_bits(trial.again(gae_lambda=0.0).model, trial.model)
    elif set(trial.logged("axes")) == {1}:
        assert min(trial.logged("least_discount")) < 0.99**1.9
    else:
        assert set(trial.logged("length")) == {2}


def _uniform(subject):
    return {"replay": ["uniform"]} | ({"prioritized": False} if subject.name == "Rainbow" else {})


@feature("`Uniform` replay", HOST, by_subject=_uniform)
def _rows_weigh_the_same(trial):
    assert set(trial.logged("least_weight")) == {1}


@feature("`Prioritized` replay", COMPILED, replay=["prioritized"])
def _rows_are_weighted(trial):
    assert min(trial.logged("least_weight")) < 0.99


@feature("`Reservoir` replay", HOST, replay=["reservoir"])
def _old_rows_outlive_newer_ones(trial):
    rewards, kept = trial.steps.reward, set(trial.model.replay_buffer.transitions().reward)
    assert kept & set(rewards) - set(rewards[-subjects.CAPACITY :])


@feature("`Hindsight` replay", COMPILED, form={"observations": "goals"}, replay=["hindsight"])
def _goals_and_rewards_are_replaced(trial):
    assert max(trial.logged("goals")) > 0
    assert min(trial.logged("least_reward")) < -9  # compute_reward's, negated and clipped to 10


@feature("`mer`", HOST, mer={"meta_rate": 0.5}, gradient_steps=2)
def _a_meta_rate_of_zero_undoes_every_round(trial):
    assert not trial.again(mer={"meta_rate": 0.0}).moved("networks")


@feature("compiled environments", COMPILED)
def _it_is_compiled(trial):
    assert trial.model.backend == "compiled"


@feature("host environments", HOST, backend="gymnasium")
def _python_steps_it(trial):
    assert trial.model.backend == "gymnasium"


SEEDS, DEVICES = "many seeds in one program", "`n_devices`"


@feature(SEEDS, COMPILED)
def _two_seeds_share_calls_and_each_has_the_results_of_a_solo_run(trial):
    models = [trial.run.make(seed=seed) for seed in (1, 0)]

    def learn(model, executor):
        model.use_executor(executor)
        model.learn(subjects.STEPS)

    with mock.patch.object(executors, "in_turn", wraps=executors.in_turn) as mapped:
        jobs = [functools.partial(learn, model) for model in models]
        executors.run_together(jobs, 2, vectorised=False)
    assert 2 in {len(call.args[1]) for call in mapped.call_args_list}
    assert same_bits(models[0], trial.again(seed=1).model)
    assert [same_bits(model, trial.model) for model in models] == [False, True]


@feature(DEVICES, SHARED, n_devices=2)
def _each_update_is_on_two_devices(trial):
    assert set(trial.logged("devices")) == {2}


@feature("ONNX export", COMPILED)
def _the_file_acts_like_predict(trial):
    """`export` runs the file beside `predict`, and refuses one that differs."""
    masks = trial.run.form.get("masks", False)
    exported = rw.export(trial.model, "policy.onnx", masks=masks)
    assert ("action_masks" in exported.inputs) == masks
    has_key = any("achieved_goal" in name for name in exported.inputs)
    assert has_key == ("`critic_only`" not in trial.run.rows)
