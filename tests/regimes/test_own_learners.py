"""Every regime trains, saves and opens a user's learner, and a variant of a shipped one."""

import jax.numpy as jnp
import numpy as np
import pytest

import rollwright as rw
from rollwright import registry
from rollwright.callbacks import StopAtStep
from tests.instruments import logged, same_bits
from tests.regimes.test_rarl import LINEAR, SMALL, Lever, rarl
from tests.regimes.test_reptile import FAMILY, TASK
from tests.regimes.test_rl2 import by_key
from tests.regimes.test_self_play import Bids, bidder


class Drifting(rw.Learner):
    """Its one parameter is its action, and grows by `step` at each update."""

    n_steps: int = 5
    step: float = 0.25

    def init(self, observation_space, action_space, key):
        return {"action": jnp.zeros(action_space.shape), "is_new": jnp.array(True)}, None

    def act(self, networks, situation, key):
        return rw.Decision(networks["action"])

    def update(self, networks, state, rollout, key, progress):
        moved = networks | {"action": networks["action"] + self.step}
        return rw.Update(moved, state, {"reward": rollout.reward.mean()})


class Bidding(Drifting):
    def act(self, networks, situation, key):
        return rw.Decision(jnp.minimum(networks["action"], 2).astype(int))


class Counting(Drifting):
    """Switches to its second action from the third step of a trial."""

    def initial_memory(self, networks):
        return jnp.zeros(())

    def act(self, networks, situation, key):
        return rw.Decision(3 + (situation.memory >= 2), situation.memory + 1)


class Fixed(rw.learners.PPO):
    choice: float = 1.0

    def act(self, networks, situation, key):
        decision = super().act(networks, situation, key)
        return decision._replace(action=jnp.full_like(decision.action, self.choice))


def action(model):
    return model.get_parameters()["networks.action"]


@pytest.mark.parametrize("form", ["class", "instance", "name"])
def test_self_play_crowns_a_users_learner_and_opens_it_again(form, monkeypatch):
    monkeypatch.setattr(registry, "_entries", dict(registry._entries))
    given = (
        {"learner": Bidding(step=1.0)} if form == "instance" else {"learner": Bidding, "step": 1}
    )
    if form == "name":
        rw.register("bidding", given.pop("learner"))
        given["learner"] = "bidding"
    model = rw.SelfPlay(None, Bids(), n_envs=2, match_every=10, match_games=4, seed=0, **given)
    model.learn(30).save("model")
    assert (model.promotions, action(model.champion)) == (2, 2)  # 1 beats 0, and 2 beats 1
    if form != "name":
        with pytest.raises(rw.RollwrightError, match=r"rw.load\(path, learner=Bidding\)"):
            rw.load("model")
    loaded = rw.load("model", Bids(), **{} if form == "name" else {"learner": Bidding})
    assert (type(loaded), loaded.step, action(loaded.archive[1])) == (rw.SelfPlay, 1, 1)
    assert action(loaded.learn(10)) == 4


def test_self_play_uses_a_variants_action_on_both_sides():
    model = bidder(learner=Fixed, choice=2, opponent="latest")
    assert model.play("latest", games=4, deterministic=False).draws == 4
    model.save("model")
    with pytest.raises(rw.RollwrightError, match=r"learner \(Fixed\)"):
        rw.SelfPlay.load("model")


def test_both_of_rarls_players_may_be_a_users():
    players = {"learner": Drifting(step=1.0), "adversary_learner": Drifting(step=-0.25)}
    push = rw.disturbances.Action(scale=0.25)  # of half the range, so a full push is 1
    model = rw.RARL(None, Lever(), disturbance=push, seed=0, **players)
    assert logged(model, 15).column("train/reward") == [0, 0.75, 1.5]
    model.save("model")
    with pytest.raises(rw.RollwrightError, match=r"adversary_learner \(Drifting\)"):
        rw.load("model", learner=Drifting)
    loaded = rw.load(
        "model", Lever(), learner=Drifting, adversary_learner=Drifting, disturbance=push
    )
    assert logged(loaded, 5).column("train/reward") == [2.25]


def test_an_adversary_with_a_replay_learns_and_resumes_exactly():
    own = {"learning_starts": 16, "batch_size": 16, "buffer_size": 200, **LINEAR}

    def made():
        return rarl(adversary_learner="td3", adversary_kwargs=own)

    whole = made().learn(192)
    assert (type(whole.adversary), len(whole.adversary.replay_buffer)) == (rw.TD3, 192)
    assert not same_bits(whole.adversary, made().adversary)
    made().learn(192, StopAtStep(100)).save("half", replay=True)
    resumed = rw.load("half", Lever()).resume()
    assert same_bits(resumed, whole)
    assert same_bits(resumed.adversary, whole.adversary)


def test_an_adversarys_class_shares_the_protagonists_settings_except_its_own():
    class Patient(Fixed):
        n_epochs: int = 7

    adversary = rarl(adversary_learner=Patient).adversary
    assert (adversary.n_epochs, adversary.learning_rate) == (7, SMALL["learning_rate"])


def test_robustness_attacks_with_any_learner():
    result = rw.robustness(
        lambda _: np.zeros(1),
        Lever(),
        episodes=1,
        disturbance=rw.disturbances.Action(scale=0.25),
        attack_steps=10,
        adversary_learner=Drifting(step=-0.25),
        adversary_kwargs={"n_envs": 1},
    )
    assert result.learned_attack == 5 * -0.5


def test_rl2_takes_a_users_learner_if_it_has_a_memory():
    model = rw.RL2(None, by_key, learner=Counting, episodes_per_trial=2, seed=0)
    model.learn(5).save("model")
    played = rw.collect(rw.load("model", by_key, learner=Counting), episodes=1)
    assert played.actions.tolist() == [3, 3, 4, 4]


@pytest.mark.parametrize(
    ("policy", "learner", "message"),
    [
        (None, Bidding, "RL2 learns in its memory, which Bidding lacks"),
        ("MlpGruPolicy", "dqn", "DQN learns from steps that are drawn from a replay"),
        ("MlpGruPolicy", Counting, "Counting builds its own networks, so policy must be None"),
        ("MlpGruPolicy", dict, "dict is not a subclass of rw.Learner"),
    ],
)
def test_a_learner_that_cannot_work_is_refused_with_the_reason(policy, learner, message):
    with pytest.raises(rw.RollwrightError, match=message):
        rw.RL2(policy, by_key, learner=learner)


def test_reptile_moves_a_users_learner_by_whole_rollouts():
    settings = {"inner_steps": 8, "meta_learning_rate": 0.5, "seed": 0}  # rounded up to 10 steps
    model = rw.Reptile(None, FAMILY, learner=Drifting, **settings)
    model.learn(30, StopAtStep(17)).save("half")
    for each in (model, rw.load("half", learner=Drifting)):
        assert each.resume().tasks_done == 3
        np.testing.assert_equal(action(each), 3 * 0.5 * 2 * 0.25)
    result = model.inner_loop(TASK, episodes=1)  # of 20 steps, and so of 4 updates
    np.testing.assert_equal(result.parameters["networks.action"], 1.75)
    assert (result.train, len(result.test)) == (None, 20)


def test_reptile_adapts_with_a_variant():
    model = rw.Reptile("MlpPolicy", FAMILY, learner=Fixed, choice=0.0, **LINEAR)
    assert rw.evaluate(model.adapt(TASK, steps=0)).mean == pytest.approx(-20)  # it stands still


def test_a_users_regime_acts_on_time_and_opens_only_as_itself():
    class Settings(rw.Regime.settings_class):
        period: int = 100

    class Rewinding(rw.Regime):
        settings_class = Settings

        def due_in(self):
            return self.steps_to(self.period)

        def between_chunks(self):
            if self.has_passed(self.period):
                policy = self.policy_state
                self.restart(policy._replace(networks=policy.networks | {"action": jnp.zeros(1)}))

    model = Rewinding(None, Lever(), learner=Drifting(step=1.0), period=15, seed=0)
    assert logged(model, 25).column("train/reward") == [0, 1, 2, 0, 1]
    model.save("model")
    with pytest.raises(rw.RollwrightError, match=r"Rewinding.load\(path\)"):
        rw.load("model", learner=Drifting)
    loaded = Rewinding.load("model", Lever(), learner=Drifting).resume(total_timesteps=35)
    assert action(loaded) == 1


def test_a_regime_that_is_always_due_is_called_once_a_step():
    class Eager(rw.Regime):
        wait, calls = 0, ()

        def due_in(self):
            return self.wait

        def between_chunks(self):
            self.calls += (self.num_timesteps,)

    model = Eager(None, Lever(), learner=Drifting, seed=0)
    assert model.learn(5).calls == (1, 2, 3, 4, 5)
    model.wait = None
    with pytest.raises(rw.RollwrightError, match=r"Eager.due_in must return a whole number"):
        model.learn(5)
    rw.Agent(Drifting(), Lever()).save("ordinary")
    with pytest.raises(rw.RollwrightError, match="not saved by a regime"):
        Eager.load("ordinary", learner=Drifting)


def test_a_regimes_state_is_not_written_as_a_callbacks():
    with pytest.raises(rw.RollwrightError, match=r"write state\(self, saved, \*, replay\)"):
        type("Mine", (rw.Regime,), {"state": lambda self: {}})


def test_a_regime_has_the_exploration_rate_of_its_learner():
    model = rw.SelfPlay("MlpPolicy", Bids(), learner="dqn", buffer_size=10)
    model.exploration_rate = 0.25
    assert model.champion.exploration_rate == 0.25
