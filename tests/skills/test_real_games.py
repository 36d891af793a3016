"""Inertia, a ball that must be called, bounces within a step, and a rival that only follows."""

import numpy as np
import pytest

import rollwright as rw
from rollwright.skills.hypotheses.proposing import hypotheses
from tests.skills.test_hypotheses import held

FIRE = 3


def rally(frames, *, lag=0, marks_absence=True, hold=True):
    """Actions 1 and 2 push a heavy bat, `lag` frames late. The ball takes four steps a frame."""
    random = np.random.default_rng(0)
    actions = held(random, frames, 4) if hold else random.integers(4, size=frames)
    bat, speed, rival, ball, velocity, rows = 50.0, 0.0, 50.0, None, None, []
    for frame, action in enumerate(actions):
        seen = (0, 0, not marks_absence) if ball is None else (*ball, 1)
        rows.append([(100, bat, 1), (8, rival, 1), seen])
        speed = 0.4 * speed + 0.6 * (0, -5, 5, 0)[actions[frame - lag]]
        bat = np.clip(bat + speed, 10, 90)
        if ball is None:
            if action == FIRE:
                ball, velocity = (
                    random.integers([30, 10], [50, 90]),
                    np.array([1, random.choice([-1, 1])]),
                )
            continue
        rival += np.clip(ball[1] - rival, -3, 3)
        for _ in range(4):
            if ball[0] == 97 and abs(ball[1] - bat) <= 10:
                velocity = np.array([-1, 1 if ball[1] > bat else -1])
            velocity[0] = 1 if ball[0] <= 10 else velocity[0]
            velocity[1] *= 1 if 5 <= ball[1] + velocity[1] <= 95 else -1
            ball = ball + velocity
        ball = None if ball[0] > 110 else ball
    objects = dict(zip(("Bat", "Rival", "Ball"), np.array(rows, float).swapaxes(0, 1), strict=True))
    return rw.skills.Recording(objects, actions, np.arange(frames) == 0)


def proposed(recording, parent):
    others = [name for name in recording.objects if name != parent]
    found = hypotheses(recording, parent, recording.objects.get(parent), others)
    return {each.target: each for each in found if each.is_proposed(1e-3)}


@pytest.mark.parametrize(("lag", "marks_absence"), [(0, True), (2, False)])
def test_the_actions_move_a_heavy_bat_and_only_call_the_ball(lag, marks_absence):
    (bat,) = proposed(rally(2000, lag=lag, marks_absence=marks_absence), "Action").values()
    assert bat.target == "Bat"
    np.testing.assert_allclose(bat.modes.steps[:, 1], [-5, 0, 5], atol=0.7)
    assert bat.response.delay == lag + 2  # 94% of its speed, against 84% a frame sooner
    assert bat.response.triggers.tolist() == [FIRE]


@pytest.mark.parametrize("marks_absence", [True, False])
def test_the_bat_turns_the_ball_and_the_ball_does_not_control_the_rival(marks_absence):
    recording = rally(8000, marks_absence=marks_absence)
    (ball,) = proposed(recording, "Bat").values()
    assert ball.target == "Ball"
    assert ball.modes.steps.tolist() == [[-4, -4, 0], [-4, 4, 0]]  # and no blend of two velocities
    assert (ball.response.delay, ball.approach) == (1, 0)
    assert "Rival" not in proposed(recording, "Ball")


def test_the_bat_moves_the_rival_only_by_way_of_the_ball():
    recording = rally(8000)
    ball, bat = recording.objects["Ball"], recording.objects["Bat"]
    is_hit = np.r_[False, False, np.diff(np.sign(np.diff(ball[:, 0]))) < 0] & (ball[:, 0] > 85)

    def startled(row):
        """It dashes to the ball's column and back, whenever that is hit."""
        columns = np.convolve(is_hit, [0, 1, 2, 3, 4, 3, 2, 1])[: len(ball)]
        latest = np.maximum.accumulate(np.where(is_hit, np.arange(len(ball)), 0))
        track = np.c_[np.full(len(ball), row), ball[latest, 1] + columns, np.ones(len(ball))]
        objects = {"Bat": bat, "Rival": track}
        return proposed(rw.skills.Recording(objects, recording.actions, recording.starts), "Bat")

    assert "Rival" in startled(row=99)
    assert not startled(row=8)
