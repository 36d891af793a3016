"""`model.policy`, against SB3's own and against values worked out by hand."""

import copy
import pickle

import numpy as np
import pytest
import torch
from gymnasium import spaces
from scipy import stats

import rollwright as rw
from tests.contract.subjects import Subject
from tests.interop.test_sb3_files import THREE, TORQUES, VECTOR, Anything, batch_of, saved

SEEN = batch_of(VECTOR, 5)


def pair(algorithm, actions, **settings):
    return saved(algorithm, Anything(VECTOR, actions), **settings), rw.load("theirs")


def close(ours, theirs):
    ours = ours.detach().cpu().numpy()
    np.testing.assert_allclose(ours, theirs.detach(), 1e-4, 1e-5, strict=True)


def refused(match):
    return pytest.raises(rw.RollwrightError, match=match)


@pytest.mark.parametrize(
    ("actions", "parameters"),
    [
        (THREE, ("probs", "logits")),
        (TORQUES, ("mean", "stddev")),
        (spaces.MultiDiscrete([3, 2]), ("probs",)),
        (spaces.MultiBinary(2), ("probs", "logits")),
    ],
)
def test_a_distribution_has_the_parameters_of_sb3s(actions, parameters):
    ours, theirs = (
        model.policy.get_distribution(model.policy.obs_to_tensor(SEEN)[0].to(model.policy.device))
        for model in pair("PPO", actions)[::-1]
    )
    parts = [each.distribution for each in (ours, theirs)]
    for own, other in zip(*parts, strict=True) if isinstance(parts[1], list) else [parts]:
        for name in parameters:
            close(getattr(own, name), getattr(other, name))
    np.testing.assert_allclose(ours.mode(), theirs.mode().detach(), atol=1e-5)


def test_calling_it_gives_actions_values_and_log_probabilities():
    theirs, ours = pair("PPO", TORQUES)
    tensor = torch.as_tensor(SEEN)
    for own, other in zip(ours.policy(tensor, True), theirs.policy(tensor, True), strict=True):
        close(own, other)
    policy = ours.policy.get_distribution(SEEN)
    draws = np.stack([policy.sample() for _ in range(100)])
    scores = (draws - policy.distribution.mean) / policy.distribution.stddev
    assert stats.kstest(scores.ravel(), "norm").pvalue > 0.01
    assert ours.policy.obs_to_tensor(SEEN[0])[1] is False
    with refused("cannot trace it. For an ONNX file, call rw.export"):
        torch.jit.trace(lambda seen: torch.as_tensor(ours.policy(seen)[0]), tensor)
    with refused("PPO has no Q-values. Use get_distribution or predict_values"):
        ours.policy.q_values(SEEN)
    with refused("Cannot evaluate these actions: action has shape"):
        ours.policy.evaluate_actions(SEEN, np.zeros((4, 2)))


def test_q_values_are_those_of_sb3s_networks():
    tensor, (theirs, ours) = torch.as_tensor(SEEN), pair("DQN", THREE)
    close(ours.q_net(tensor), theirs.q_net(tensor))
    close(ours.policy.q_values(SEEN, [2] * 5), theirs.q_net(tensor)[:, 2])
    with refused("DQN has no state values. Use q_values"):
        ours.policy.predict_values(SEEN)

    (theirs, ours), actions = pair("SAC", TORQUES), batch_of(TORQUES, 5)
    unit = torch.as_tensor(theirs.policy.scale_action(actions))
    close(ours.policy.q_values(SEEN, actions), torch.cat(theirs.critic(tensor, unit), 1))
    close(ours.critic(tensor, unit)[1], theirs.critic(tensor, unit)[1])
    close(ours.actor(tensor, deterministic=True), theirs.actor(tensor, deterministic=True))
    mean, log_std, _ = theirs.actor.get_action_dist_params(tensor)
    of_unit = theirs.actor.action_dist.proba_distribution(mean, log_std).log_prob(unit)
    density = ours.policy.get_distribution(SEEN).log_prob(actions)
    np.testing.assert_allclose(density, of_unit.detach() - np.log(0.5 * 3.5), atol=1e-3)


@pytest.mark.parametrize("name", ["RecurrentPPO", "OffPAC"])
def test_it_agrees_with_predict_under_a_normaliser_masks_and_a_memory(name):
    model = Subject(name).make(env_kwargs={"actions": "discrete", "masks": True}, normalize=True)
    random, weights = np.random.default_rng(0), model.get_parameters()
    model.set_parameters({k: random.uniform(0.1, 2, v.shape) * random.choice([-1, 1], v.shape)
                          if "networks" in k else v + 1.5 for k, v in weights.items()})  # fmt: skip
    seen, masks, state = 2 + 9 * random.normal(size=(40, 2)), [[False, True, True]] * 40, None
    for _ in range(2):
        policy = model.policy.get_distribution(seen, state, action_masks=masks)
        actions, state = model.predict(seen, state, deterministic=True, action_masks=masks)
        if name == "RecurrentPPO":
            policy, memory = policy
            np.testing.assert_allclose(memory, state, atol=1e-5)
        assert len({*actions}) == 2
        np.testing.assert_equal(policy.distribution.probs.argmax(1).numpy() - 1, actions)
        assert not policy.distribution.probs[:, 0].any()


def test_a_copy_of_the_policy_stays_as_it_was_while_the_view_follows_the_agent():
    model = Subject("PPO").make(env_kwargs={})
    view, seen = model.policy, np.float32([2.5, 2.5])
    copies = copy.deepcopy(view), pickle.loads(pickle.dumps(view))
    before = view.predict_values(seen).item()
    model.set_parameters({name: array + 1 for name, array in model.get_parameters().items()})
    assert view.predict_values(seen).item() == pytest.approx(before + 6)  # 2.5 + 2.5, and a bias
    assert [each.predict_values(seen).item() for each in copies] == [before] * 2


def test_a_learner_of_ones_own_is_told_what_to_write():
    advice = "Use predict. A learner of your own gives these in its method `prediction`"
    with refused(f"OwnLearner has no state values. {advice}"):
        Subject("Learner").make().policy.predict_values(np.float32([2, 2]))
