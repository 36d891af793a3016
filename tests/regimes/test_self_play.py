from pathlib import Path

import imageio.v2 as imageio
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo import ParallelEnv, make

import rollwright as rw
from rollwright.cli.main import main
from rollwright.regimes import self_play
from rollwright.settings.regimes import SelfPlaySettings
from tests.instruments import logged, same_bits


class Bids(rw.envs.CompiledGame):
    """For five steps, the higher bid wins 1. A player sees its number, the step and the other's
    last bid. The highest bid is never legal for player 1."""

    observation_space, action_space = spaces.Box(0, 9, (3,)), spaces.Discrete(4)

    def initial(self, key):
        return 0, jnp.zeros(2, int)

    def advance(self, state, actions, key):
        lead = jnp.sign(actions[0] - actions[1])
        return rw.envs.Outcome((state[0] + 1, jnp.array(actions)), (lead, -lead), state[0] == 4)

    def observe(self, state, player):
        return jnp.array([player, state[0], state[1][1 - player]])

    def legal_actions(self, state, player):
        return jnp.arange(4) < 4 - player


class HostBids(ParallelEnv):
    possible_agents = ("first", "second")
    metadata = {"name": "bids"}  # noqa: RUF012

    def observation_space(self, agent):
        return Bids.observation_space

    def action_space(self, agent):
        return Bids.action_space

    def seen(self, bids):
        views = {name: [i, self.count, bids[1 - i]] for i, name in enumerate(self.agents)}
        return views, {n: {"action_mask": np.arange(4) < 4 - i} for i, n in enumerate(self.agents)}

    def reset(self, seed=None, options=None):
        self.agents, self.count = self.possible_agents, 0
        return self.seen([0, 0])

    def step(self, actions):
        self.count, bids = self.count + 1, [actions[name] for name in self.agents]
        assert bids[1] < 3
        lead, (views, infos) = np.sign(bids[0] - bids[1]), self.seen(bids)
        ends = (dict.fromkeys(self.agents, end) for end in (self.count == 5, False))
        return views, {"first": lead, "second": -lead}, *ends, infos


def bidder(game=None, **changes):
    settings = {"n_envs": 8, "n_steps": 8, "batch_size": 64, "n_epochs": 2, "learning_rate": 0.01}
    settings |= {"match_every": 320, "match_games": 32, "swap_every": 64, "seed": 0, **changes}
    return rw.SelfPlay("MlpPolicy", game or Bids(), policy_kwargs={"net_arch": []}, **settings)


class Steps(rw.callbacks.BaseCallback):
    def __init__(self):
        super().__init__()
        self.rows, self.slots = [], []

    def _on_step(self):
        self.rows.append(self.locals["transition"])
        self.slots.append([info["opponent_slot"] for info in self.locals["infos"]])

    def column(self, field):
        return np.array([getattr(row, field) for row in self.rows])


@pytest.mark.parametrize(
    ("game", "opponent", "backend"),
    [
        (Bids(), lambda seen: seen[0].astype(int) + 1, "compiled"),
        (Bids(), lambda seen: int(seen[0]) + 1, "gymnasium"),
        (HostBids, lambda seen: int(seen[0]) + 1, "gymnasium"),
    ],
    ids=["compiled", "opponent in Python", "PettingZoo"],
)
def test_each_player_has_its_own_view_and_games_last_across_rollouts(game, opponent, backend):
    model, steps = bidder(game, opponent=opponent, match_every=0), Steps()
    log = logged(model, 320, callback=steps)
    assert model.backend == backend
    side, count, others_bid = np.moveaxis(steps.column("next_observation"), -1, 0)
    assert 0.3 < side.mean() < 0.7
    assert (count == np.arange(40)[:, None] % 5 + 1).all()
    assert (others_bid == (1 - side) + 1).all()
    assert (steps.column("reward") == np.sign(steps.column("action") - others_bid)).all()
    assert (steps.column("action")[side == 1] < 3).all()
    for game in log.episodes:
        results = [game.info[name] for name in ("loss", "draw", "win", "score_difference")]
        assert results == [game.reward < 0, game.reward == 0, game.reward > 0, game.reward]
    assert len(log.episodes) == 64


def test_a_function_that_draws_from_numpy_is_not_compiled_to_a_constant():
    random = np.random.default_rng(0)
    assert bidder(opponent=lambda _: jnp.asarray(random.integers(3))).backend == "gymnasium"


@pytest.mark.parametrize("game", [Bids(), HostBids], ids=["compiled", "PettingZoo"])
def test_a_champion_is_gated_and_comes_in_only_when_a_game_starts(game):
    model, steps = bidder(game, match_every=256, promotion_score=0.7, archive_size=2), Steps()
    log = logged(model, 2560, callback=[steps, rw.callbacks.SaveChampion("best.zip")])
    promoted = np.array(log.column("match/score_difference")) > 0.7
    assert log.column("match/promotions") == promoted.cumsum().tolist()
    assert 2 <= model.promotions < 10
    tallies = [log.column(f"match/{name}") for name in ("wins", "draws", "losses")]
    assert set(np.sum(tallies, 0)) == {32}
    assert model.elo > 200
    changes = np.diff(steps.slots, axis=0) != 0
    assert changes.any()
    assert steps.column("terminated")[:-1][changes].all()
    assert same_bits(model.champion, rw.load("best.zip"))
    assert same_bits(model.archive[0], bidder(game))  # the anchor of the ratings is kept
    assert len(model.archive) == 2
    assert model.play("random", 32).mean > 2
    assert set(rw.evaluate(model, game, 8).lengths) == {5}
    assert model.play(model.champion, 32).mean < 2


@pytest.mark.parametrize("settings", [{}, {"opponent": "latest"}, {"opponent": "archive"}])
def test_resume_has_the_same_bits(settings):
    whole = bidder(**settings).learn(1280)
    bidder(**settings).learn(1280, rw.callbacks.StopAtStep(660)).save("half")
    resumed = rw.load("half", Bids()).resume()
    assert same_bits(resumed, whole)
    assert (resumed.elo, resumed.promotions) == (whole.elo, whole.promotions)


def test_a_share_of_games_is_against_the_latest_copy():
    model, steps = bidder(HostBids, opponent="archive", latest_share=0.75), Steps()
    model.learn(1280, steps)
    assert np.bincount(np.ravel(steps.slots)) / 1280 == pytest.approx(
        [0.125, 0.125, 0.75], abs=0.07
    )


def test_the_latest_opponent_follows_the_learner_and_a_checkpoint_can_be_the_opponent():
    model, steps = bidder(opponent="latest", match_every=0, learning_rate=0.05), Steps()
    model.learn(2560, steps)
    side, _, others_bid = np.moveaxis(steps.column("next_observation")[-20:], -1, 0)
    assert (others_bid == 2 + side).mean() > 0.9
    model.save("strong")
    assert bidder().play("strong", 32, deterministic=False).mean < -2
    assert rw.load("strong", Bids(), opponent="archive", match_every=64).learn(64).elo > 0


@pytest.mark.parametrize(
    "settings",
    [
        {
            "learner": rw.DQN,
            "buffer_size": 999,
            "learning_rate": 0.03,
            "gamma": 0.0,
            "train_freq": 1,
        },
        {"policy": "MlpGruPolicy", "objective": "kl2clip", "n_steps": 8, "learning_rate": 0.01},
    ],
    ids=["DQN", "recurrent"],
)
@pytest.mark.long
def test_other_learners_learn_the_game(settings):
    settings = {"policy": "MlpPolicy", **settings}
    network = {"net_arch": [], **({"lstm_hidden_size": 8} if "objective" in settings else {})}
    model = rw.SelfPlay(
        game=Bids(),
        n_envs=8,
        policy_kwargs=network,
        seed=0,
        opponent="latest",
        swap_every=512,
        **settings,
    )
    assert model.learn(3000).play("random", 32).mean > 2


def test_a_real_pettingzoo_game_from_the_command_line_is_filmed():
    game = ["classic/rps-v2", "--env-kwargs", "{max_cycles: 3}"]
    flags = "--steps 128 --n-steps 32 --n-envs 2 --match-every 64 --match-games 4 --out run"
    main(["train", "selfplay", *game, *flags.split(), "--promotion-score", "-9"])
    assert Path("run/best.zip").exists()
    main(["record", "run", "--out", "match.gif"])
    assert len(imageio.mimread("match.gif")) > 1
    model = rw.load("run/model.zip", make("parallel", game[0], max_cycles=3), n_envs=1)
    assert len(model.learn(32).play(lambda _: 0, 5).scores) == 5


class Crowd(HostBids):
    possible_agents = ("a", "b", "c")


class Unequal(HostBids):
    def action_space(self, agent):
        return spaces.Discrete(len(agent))


@pytest.mark.parametrize(
    ("game", "settings", "message"),
    [
        (Crowd, {}, r"bids has 3 players \(a, b, c\)"),
        (Unequal(), {}, r"action space of first is Discrete\(5\), and that of second"),
        (lambda: make("aec", "classic/rps-v2"), {}, "parallel_env"),
        ("classic/rsp-v2", {}, "Did you mean 'classic/rps-v2'"),
        ("os:nothing", {}, "Cannot find the game"),
        ("CartPole-v1", {}, "not a two-player game"),
        (Bids(), {"opponent": "chmapion"}, "Did you mean 'champion'"),
        (Bids(), {"opponent": "scripted"}, "no scripted opponent"),
        (Bids(), {"match_evry": 1}, "Did you mean 'match_every'"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(game, settings, message):
    with pytest.raises(rw.RollwrightError, match=message):
        bidder(game, **settings)


def test_an_opponent_for_other_spaces_is_refused():
    with pytest.raises(rw.RollwrightError, match="other player's observation space"):
        bidder(opponent=rw.PPO("MlpPolicy", "CartPole-v1"))


AUTO = {"match_every": "auto", "swap_every": "auto"}


@pytest.mark.parametrize(
    ("game", "settings", "steps", "period"),
    [
        (Bids(), AUTO, 1280, 128),
        (HostBids, AUTO, 320, 64),  # a tenth would be less than a rollout
        (Bids(), {"match_every": 0.25}, 1280, 320),
    ],
)
def test_matches_follow_the_length_of_the_run(game, settings, steps, period):
    assert AUTO.items() <= SelfPlaySettings.defaults().items()
    model, seen = bidder(game, learning_rate=0.05, **settings), Steps()
    log = logged(model, steps, callback=seen)
    assert log.steps_with("match/wins") == list(range(period, steps + 1, period))
    assert 1 in np.ravel(seen.slots)  # a trained champion has come in


def test_the_latest_opponent_changes_within_a_short_run():
    model, steps = (
        bidder(opponent="latest", learning_rate=0.05, **AUTO | {"match_every": 0}),
        Steps(),
    )
    model.learn(2560, steps)
    side, _, others_bid = np.moveaxis(steps.column("next_observation")[-20:], -1, 0)
    assert (others_bid == 2 + side).mean() > 0.9


def test_a_clear_winner_is_promoted_however_small_the_stakes():
    class Pennies(HostBids):
        def step(self, actions):
            views, rewards, *rest = super().step(actions)
            return views, {name: each / 100 for name, each in rewards.items()}, *rest

    def promotions(lead, **settings):
        model = bidder(Pennies, learning_rate=0, match_every=64, **settings)
        model.set_parameters({"networks.head.logits.bias": lead * np.arange(4.0)}, False)
        return model.learn(64).promotions

    assert [promotions(9), promotions(9, promotion_score=0.5), promotions(0)] == [1, 0, 0]


def test_a_given_period_that_the_run_never_reaches_warns():
    with pytest.warns(UserWarning, match="before the first match"):
        bidder().learn(64)


def test_a_match_marks_the_games_that_its_horizon_cut():
    assert bidder(HostBids, match_horizon=3).play("random", 4).cut.tolist() == [True] * 4
    assert not bidder(HostBids).play("random", 4).cut.any()


def test_elo():
    assert self_play.rating([100] * 1099, [1] * 999 + [0.5] + [0] * 99) == pytest.approx(
        500, abs=0.1
    )
    assert 700 < self_play.rating([0] * 100, [1] * 100) < 1000
