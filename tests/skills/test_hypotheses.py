import itertools
import types

import jax
import numpy as np
import pytest

import rollwright as rw
from rollwright.skills.changepoints.champ import WINDOW, Detector
from rollwright.skills.changepoints.models import Noise
from rollwright.skills.hypotheses import modes
from rollwright.skills.hypotheses.proposing import hypotheses

BOUNCES = [[-2, -1, 0], [-2, 1, 0], [-1, -1, 0], [-1, 1, 0]]


def held(random, frames, choices):
    """Each choice lasts for six frames on average."""
    return random.integers(choices, size=frames)[np.cumsum(random.random(frames) < 1 / 6)]


def played(env, frames):
    """Random play, stepped here so as not to depend on the explorer."""

    def step(state, inputs):
        outcome = env.advance(state, *inputs)
        fresh = env.initial(inputs[1])
        after = jax.tree.map(
            lambda *both: jax.numpy.where(outcome.terminated, *both), fresh, outcome.state
        )
        return after, (env.observe(state), outcome.terminated)

    actions = held(np.random.default_rng(0), frames, env.action_space.n)
    keys = jax.random.split(jax.random.key(0), frames)
    seen, ended = jax.jit(lambda: jax.lax.scan(step, env.initial(keys[0]), (actions, keys))[1])()
    return rw.skills.Recording(jax.device_get(seen), actions, np.r_[True, ended[:-1]])


@pytest.fixture(scope="module")
def breakout():
    return played(rw.envs.ObjectBreakout(), 24_000)


def changed(recording, frames=None, **objects):
    tracks = {name: track[:frames] for name, track in {**recording.objects, **objects}.items()}
    return rw.skills.Recording(tracks, recording.actions[:frames], recording.starts[:frames])


def proposed(recording, parent="Action", **options):
    found = rw.skills.propose(recording, parent, **options)
    return {each.target: each for each in found if each.p_value < 1e-3 and len(each.modes)}


def test_actions_move_the_paddle_and_the_paddle_turns_the_ball_but_not_a_distractor(breakout):
    random = np.random.default_rng(1)
    steps = np.stack([held(random, len(breakout), 3) - 1 for _ in range(2)], 1)
    wander = np.abs(steps.cumsum(0) % (40, 120) - (20, 60)) + np.array([58, 12])
    recording = changed(breakout, Distractor=np.c_[wander, np.ones(len(wander))])

    (paddle,) = proposed(changed(recording, 2000)).values()
    assert paddle.target == "Paddle"
    np.testing.assert_allclose(paddle.modes, [[0, -2, 0], [0, 0, 0], [0, 2, 0]], atol=1e-6)

    (ball,) = proposed(recording, "Paddle").values()
    assert ball.target == "Ball"
    assert ball.modes.tolist() == BOUNCES  # with no respawn, and no bounce off a wall
    assert ball.offsets[:, 1].argsort().tolist() == [2, 0, 1, 3]  # along the paddle
    (whole,) = hypotheses(recording, "Paddle", recording.objects["Paddle"], ["Ball"])
    assert 4 <= whole.reach <= 8


def test_names_axes_units_and_noise_change_nothing(breakout):
    random = np.random.default_rng(2)

    def disguised(name):
        track = breakout.objects[name][:, [1, 0, 2]] * (0.01, 0.01, 1)
        return track + random.normal(0, 0.0005, track.shape) * (1, 1, 0)

    objects = {"Ball": disguised("Paddle"), "x": disguised("Ball")}
    recording = rw.skills.Recording(
        objects, np.array([7, 5, 8, 6])[breakout.actions], breakout.starts
    )
    (paddle,) = proposed(changed(recording, 2000)).values()
    assert (paddle.target, (100 * paddle.modes[:, 0]).round().tolist()) == (
        "Ball",
        [-2, 0, 2],
    )
    steps = (100 * proposed(recording, "Ball")["x"].modes[:, [1, 0, 2]]).round()
    assert sorted(steps.tolist()) == BOUNCES


def test_a_disconnected_paddle_gets_no_edge_and_other_determiners_give_other_modes(breakout):
    short = changed(breakout, 2000)
    unrelated = held(np.random.default_rng(3), 2000, 4)
    assert not proposed(rw.skills.Recording(short.objects, unrelated, short.starts))
    assert len(proposed(short, determiner="behaviour")["Paddle"].modes) == 3
    pair = {name: breakout.objects[name] for name in ("Paddle", "Ball")}
    pair = rw.skills.Recording(pair, breakout.actions, breakout.starts)
    assert len(proposed(pair, "Paddle", determiner="proximity")["Ball"].modes) == 1
    assert proposed(breakout, "Ball")["Block"].modes.tolist() == [[0, 0, -1]]
    with pytest.raises(rw.RollwrightError, match="determiner from Action 'proximity'"):
        rw.skills.propose(short, determiner="proximity")
    with pytest.raises(rw.RollwrightError, match="Did you mean 'Paddle'"):
        rw.skills.propose(short, "padle")


@pytest.mark.parametrize(("noise_on", "correlation"), [("steps", 0.0), ("positions", 1.0)])
def test_a_level_finds_the_changepoint_that_champ_finds(noise_on, correlation):
    random, outcomes = np.random.default_rng(0), []
    detector = Detector.of(Noise(np.full(2, 0.2 / np.sqrt(1 - correlation / 2)), correlation))
    changed_ago = jax.jit(jax.vmap(detector.changed, (None, 0)))
    for turn, _ in itertools.product(range(1, WINDOW + 1), range(8)):
        steps = np.repeat(random.normal(0, 0.7, (2, 2)), [turn, WINDOW - turn], 0)
        noise = random.normal(0, 0.2, (WINDOW + 1, 2))
        track = np.r_[[[0, 0]], steps.cumsum(0)] + (
            noise.cumsum(0) if noise_on == "steps" else noise
        )
        last = rw.skills.segment(track, 0.2, noise_on=noise_on, models="constant").segments[-1]
        lag = changed_ago(np.diff(track, axis=0), np.arange(WINDOW + 1)).argmax()
        assert lag == last.stop - last.start
        outcomes.append(int(lag))
    assert set(outcomes) == set(range(1, WINDOW + 1))


def test_a_cart_that_is_mostly_against_a_wall_still_has_its_modes():
    actions = held(np.random.default_rng(0), 2000, 3) - 1
    places = list(itertools.accumulate(actions, lambda x, a: min(max(x + a, 0), 4), initial=2))
    cart = np.c_[np.zeros(2000), places[:-1], np.ones(2000)]
    found = proposed(rw.skills.Recording({"Cart": cart}, actions, np.arange(2000) == 0))
    assert found["Cart"].modes[:, 1].round().tolist() == [-1, 0, 1]


@pytest.mark.parametrize("lead", [0, 1])
def test_a_bounce_is_aimed_at_where_the_game_tests_for_it(lead):
    """Two zones of two columns each, met mostly from the left; and one bounce off a wall too."""
    tested = np.array([-2.5, -2.5, -1.5, -1.5, -2.5, 1.5, 1.5, 2.5, 2.5, 1.5, -5.5])
    came = np.array([1, 1, 1, -1, -1, 1, 1, 1, -1, -1, -1])
    went = np.r_[[-1] * 5, [1] * 6]
    earlier, onward = (
        np.c_[np.full(11, row), each, np.zeros(11)] for row, each in ((1, came), (-1, went))
    )
    contacts = types.SimpleNamespace(earlier=earlier, onward=onward)
    unaimed = modes.Modes(onward[[0, 5]], None, None, np.zeros((2, 3)), None)
    at_turns = np.c_[np.full(11, -1), tested] - lead * earlier[:, :2]
    found, _ = modes.aimed(unaimed, contacts, at_turns, along=1)
    assert found.offsets.tolist() == [[-1, -2, 0], [-1, 2, 0]]
