"""MAPPO: what each player learns from, and what it is shown."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from mpe2 import simple_v3

import rollwright as rw
from rollwright.cli.main import main as command
from rollwright.errors import SettingError, SpaceError
from tests.instruments import logged
from tests.regimes.teams import BEST, LINEAR, TINY, ParallelShifts, Shifts, Unlike

GAMES = pytest.mark.parametrize("game", [Shifts, ParallelShifts])


def team(game=Shifts, policy="MlpPolicy", **settings):
    return rw.MAPPO(policy, game, **TINY | LINEAR | settings)


class Spy(rw.learners.PPO):
    """Reports the rollout that it is given, as per-sample metrics."""

    def update(self, networks, state, rollout, key, progress):
        networks, state, metrics = super().update(networks, state, rollout, key, progress)
        seen = {name: getattr(rollout, name) for name in ("reward", "terminated", "truncated")}
        seen |= {"present": rollout.is_present, **rollout.extras}
        seen |= {"coin": rollout.observation["observation"][..., 0], "action": rollout.action}
        return rw.Update(networks, state, metrics | seen)


def rows_of(model, name):
    """By time, environment and player."""
    return np.asarray(model.last_samples()[name]).reshape(12, 4, 3)


@GAMES
def test_each_player_gets_its_own_steps_and_learns_from_them(game):
    model = team(game, learner=Spy, record_info=["hour", "place"], learning_rate=0.2).learn(48)
    hours, present = (np.arange(12) % 6)[:, None, None], rows_of(model, "present")
    assert (rows_of(model, "hour") == hours)[present].all()
    assert (rows_of(model, "place") == np.arange(3))[present].all()
    start, end = np.array(Shifts.HOURS).T
    assert (present == ((start <= hours) & (hours < end))).all()
    right = rows_of(model, "action") == (rows_of(model, "coin") > 0)
    assert (rows_of(model, "reward") == present * right * [1, 2, 3]).all()
    assert (rows_of(model, "terminated") == ~present | (hours + 1 == end)).all()
    assert (rows_of(model, "truncated") == present & (hours == 5)).all()

    model.learn(20 * 48)
    assert rw.evaluate(model, episodes=4).mean == BEST
    model.get_env().set_attr("wage", 2.0)
    assert model.get_env().get_attr("wage") == [2.0] * 4
    model.learn(96)
    assert rows_of(model, "reward").max() == 6
    assert rw.evaluate(model, episodes=4).mean == 2 * BEST

    played, total = ParallelShifts(), 0
    seen, infos = played.reset(seed=0)
    while played.agents:
        masks = {player: infos[player]["action_mask"] for player in played.agents}
        seen = {player: seen[player] for player in played.agents}
        actions, _ = model.predict(seen, deterministic=True, action_masks=masks)
        seen, rewards, *_, infos = played.step(actions)
        total += sum(rewards.values())
    assert total == BEST
    with pytest.raises(SettingError, match="action_masks"):
        model.predict({"worker_0": [1.0]})
    with pytest.raises(SpaceError, match="Did you mean 'worker_"):
        model.predict({"worker": [1.0]})
    with pytest.raises(SpaceError, match="Unknown player 'worker'"):
        model.predict({"worker_0": [1.0]}, action_masks={"worker": [1, 0, 0]})
    model.set_env(model.get_env())
    assert 0 < rw.evaluate("random", model.get_env()).mean < 2 * BEST


def test_absent_rows_change_no_update():
    """Beside as many absent rows, full of other numbers, the same weights and figures result."""
    learner = rw.learners.PPO(
        n_steps=8, batch_size=16, n_epochs=2, ent_coef=0.1, objective="adaptivekl", **LINEAR
    )
    key, random = jax.random.key(0), np.random.default_rng(0)
    networks, state = learner.init(spaces.Box(-9, 9, (2,)), spaces.Discrete(3), key)
    seen, after = random.normal(size=(2, 8, 2, 2)).astype(np.float32)
    present = np.broadcast_to([True, False], (8, 2))
    actions, rewards = random.integers(3, size=(8, 2)), random.normal(size=(8, 2))
    extras = {"player_is_present": present}
    padded = rw.Transition(seen, actions, rewards, after, ~present, present & False, extras)
    alone = jax.tree.map(lambda rows: rows[:, :1], padded._replace(extras={}))
    ours, theirs = (
        jax.jit(lambda rows: learner.update(networks, state, rows, key, 0.0))(rollout)
        for rollout in (padded, alone)
    )
    for mine, other in zip(jax.tree.leaves(ours[:2]), jax.tree.leaves(theirs[:2]), strict=True):
        np.testing.assert_allclose(mine, other, atol=1e-6)
    for name, value in theirs.metrics.items():
        if not jnp.ndim(value):
            np.testing.assert_allclose(ours.metrics[name], value, atol=1e-5, err_msg=name)


def test_groups_learn_apart_and_only_central_critics_read_the_state(tmp_path):
    model = team(Unlike, learning_rate=0.1, player_ids=True)
    assert model.members == {"caller": ("caller_0", "caller_1"), "mover": ("mover",)}
    last = logged(model, 100 * 48).rows[-1]
    assert last["rollout/ep_return_caller_mean"] > 1.9
    assert last["rollout/ep_rew_mean"] == pytest.approx(
        last["rollout/ep_return_caller_mean"] + last["rollout/ep_return_mover_mean"]
    )
    assert last["train/mover/explained_variance"] > 0.9

    batch = {"caller_1": np.array([0, 1]), "mover": {"place": np.zeros((2, 2))}}
    actions, _ = model.predict(batch, deterministic=True)
    assert actions.keys() == batch.keys()
    assert (actions["caller_1"] == [0, 1]).all()
    assert (actions["mover"] == 1).all()
    assert "global_state" not in rw.export(model, tmp_path / "team.onnx").inputs

    independent = team(Unlike, central_critic=False)
    assert "global_state" not in independent.observation_space.spaces
    assert independent.networks["mover"].encoder.size == 2
    assert independent.networks["mover"].critic_encoder is None


class Squared(rw.rewards.Reward):
    def init(self, observation_space, action_space, key):
        return jnp.zeros(())

    def observe(self, state, rollout):
        return state + rollout.is_present.sum(), {"seen": state}

    def reward(self, state, transition):
        return transition.reward**2


def test_a_run_with_memory_and_statistics_resumes_exactly(tmp_path):
    def fresh():
        options = {"net_arch": [], "lstm_hidden_size": 2}
        groups = {"early": ["worker_0", "worker_1"], "late": ["worker_2"]}
        settings = {"policy_kwargs": options, "normalize": True, "reward_fn": Squared()}
        return team(Shifts, "MlpGruPolicy", groups=groups, objective="kl_klrollback", **settings)

    whole = fresh().learn(144)
    fresh().learn(144, rw.callbacks.StopAtStep(64)).save(tmp_path / "team")
    resumed = rw.load(tmp_path / "team", Shifts, reward_fn=Squared()).resume()
    for name, array in whole.get_parameters().items():
        np.testing.assert_array_equal(resumed.get_parameters()[name], array, name)
    counts = [each.returns.seen for each in whole.policy_state.normalizer.groups.values()]
    assert counts == [24 * (6 + 2), 24 * 3]
    assert logged(resumed, 48).rows[-1]["rollout/late/reward_seen"] == 24 * 3

    masks = dict.fromkeys(Shifts.players, (1, 1, 0))
    _, memory = whole.predict({"worker_0": [1.0], "worker_2": [1.0]}, action_masks=masks)
    assert (memory["early"][0].any(-1) == [True, False]).all()
    with pytest.raises(SettingError, match="made for central_critic=True"):
        rw.load(tmp_path / "team", central_critic=False)
    with pytest.raises(SettingError, match="cannot change norm_obs"):
        rw.load(tmp_path / "team", normalize=False)


def test_what_a_callback_adds_to_the_reward_is_shared_among_those_present():
    class Bonus(rw.callbacks.BaseCallback):
        def _on_step(self):
            self.locals["rewards"] += 6
            return True

    model = team(learner=Spy, record_info=["hour", "place"], env_kwargs={"wage": 0.0}).learn(
        48, Bonus()
    )
    present = rows_of(model, "present")
    assert (rows_of(model, "reward") == 6 * present / present.sum(-1, keepdims=True)).all()


@pytest.mark.parametrize(
    ("game", "settings", "message"),
    [
        (Unlike, {"groups": {"all": Unlike.players}}, "spaces of caller_0 and mover differ"),
        (Unlike, {"groups": {"some": ["mover"]}}, "caller_0 must be in one of the groups"),
        (Unlike, {"groups": {"some": ["nobody"]}}, "groups names 'nobody', but Unlike has"),
        (Unlike, {"groups": "alone"}, '"spaces", "players"'),
        (
            Unlike,
            {"learner": "ppo", "policy_kwargs": {"net_arch": [4, {"pi": [], "vf": []}]}},
            "central_critic=False",
        ),
        ("CartPole-v1", {}, "is not a game for several players"),
        ("classic/tictactoe_v3", {}, "turn-based"),
    ],
)
def test_what_does_not_fit_is_refused(game, settings, message):
    with pytest.raises((SettingError, SpaceError), match=message):
        team(game, **settings)


def test_other_learners_and_agents_are_refused():
    with pytest.raises(SettingError, match="needs PPO's learner"):
        rw.MAPPO("MlpPolicy", Shifts, learner="dqn")
    with pytest.raises(SpaceError, match=r"3 players.*rw\.MAPPO takes any"):
        rw.SelfPlay("MlpPolicy", Shifts)
    with pytest.raises(SpaceError, match="MAPPO"):
        rw.PPO("MlpPolicy", Shifts())


def test_copies_of_a_pettingzoo_object_keep_its_changed_numbers():
    game = simple_v3.parallel_env()
    game.unwrapped.max_cycles = 2
    assert rw.evaluate("random", team(game).get_env(), 4).lengths.tolist() == [2] * 4


def test_curiosity_meets_only_present_players():
    rows, present = np.arange(8.0).reshape(2, 4, 1), np.tile([True, False, True, False], (2, 1))
    rollout = rw.Transition(*[None] * 3, rows, None, None, {"player_is_present": present})
    part = rw.rewards.RND(width=2, features=2)
    state = part.init(spaces.Box(0, 9, (1,)), None, jax.random.key(0))
    assert jax.jit(part.observe)(state, rollout)[0].observations[0].mean == pytest.approx(3, 1e-3)


def test_the_command_line_trains_evaluates_and_films_a_team(tmp_path, capsys):
    run, flags = (
        tmp_path / "run",
        ["--steps", "96", "--n-envs", "2", "--n-steps", "24", "--n-epochs", "1"],
    )
    command(["train", "mappo", "mpe/simple_adversary_v3", "--out", str(run), *flags])
    assert "train/adversary/loss" in (run / "progress.csv").read_text()
    command(["evaluate", str(run), "--episodes", "2"])
    assert "over 2 episodes" in capsys.readouterr().out
    command(["record", str(run), "--out", str(tmp_path / "team.gif")])
    assert (tmp_path / "team.gif").stat().st_size > 1000
