"""The tracker, against the true positions in games that are drawn here, and in ours."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import rollwright as rw


class Court(gymnasium.Env):
    """Two like bats, a two-coloured ball that is away at times, coins, and a counter of frames.

    The left bat follows the actions, and can slide behind the top wall. `look` changes the frames.
    """

    action_space = spaces.Discrete(3)
    COINS = np.array([(22 + 9 * row, 40) for row in range(4)])

    def __init__(self, look="colour", loose=False):
        self.look, self.loose = look, loose
        self.texture = np.random.default_rng(0).integers(60, size=(64, 80, 3))
        self.reset(seed=0)
        sample = self._seen()
        self.observation_space = spaces.Box(
            0, 1 if look == "float" else 255, sample.shape, sample.dtype
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bats, self.coins, self.age, self.push = np.array([30, 30]), np.ones(4, bool), 0, 0
        self._serve()
        self.earlier = [self._frame()] * 3
        return self._seen(), {}

    def _serve(self):
        self.ball = np.array([self.np_random.integers(16, 56), 60])
        self.velocity, self.away = np.array([self.np_random.choice([-1, 1]), -2]), 5

    def step(self, action):
        self.age += 1
        if self.np_random.random() < 0.15:
            self.push = self.np_random.integers(3)
        moves = np.array([self.push if self.loose else action, self.push]) - 1
        self.bats = (self.bats + 3 * moves).clip([9, 12], 54)
        self.away -= 1
        if self.away < 0:
            self.velocity[0] *= 1 if 12 <= self.ball[0] + self.velocity[0] <= 61 else -1
            self.ball += self.velocity
            self.coins &= (np.abs(self.COINS - self.ball) > 2).any(1)
        if self.ball[1] < 2:
            self._serve()
        self.earlier = [*self.earlier[1:], self._frame()]
        return self._seen(), 0.0, False, self.age == 200, {}

    def truth(self):
        return {
            "left": (self.bats[0] + 5, 7.5, 1),
            "right": (self.bats[1] + 5, 72.5, 1),
            "ball": (*(self.ball + 1.5), self.away < 0),
        }

    def _frame(self):
        frame = self.texture.copy() if self.look == "textured" else np.full((64, 80, 3), 30)
        for row, column in self.COINS[self.coins]:
            frame[row : row + 4, column : column + 4] = (200, 170, 0)
        for row, column in zip(self.bats, (6, 71), strict=True):
            frame[row : row + 10, column : column + 3] = (90, 200, 120)
        if self.away < 0:
            row, column = self.ball
            frame[row : row + 3, column : column + 3] = (250, 250, 250)
            frame[row + 1, column : column + 3] = (250, 140, 140)
        frame[9:12] = 120
        for place, digit in enumerate(f"{self.age:03}"):
            glyph = np.random.default_rng(int(digit)).random((5, 3)) < 0.6
            frame[1:6, 30 + 4 * place : 33 + 4 * place][glyph] = 250
        if self.look == "noisy":
            frame = (frame + self.np_random.normal(0, 5, frame.shape)).clip(0, 255)
        return frame.astype(np.uint8)

    def _seen(self):
        frame = self.earlier[-1]
        return {
            "grey": lambda: frame.mean(2).astype(np.uint8),
            "stacked": lambda: np.mean(self.earlier, 3).astype(np.uint8),
            "float": lambda: np.float32(frame.transpose(2, 0, 1) / 255),
            "large": lambda: frame.repeat(3, 0).repeat(3, 1),
        }.get(self.look, lambda: frame)()


def shares_within(env, truth, steps, pixels, zoom=1):
    """For each true object: the share of its visible positions that the best tracked one has."""
    random, seen, wanted = np.random.default_rng(1), [env.reset(seed=5)[0]], [truth()]
    for action in random.integers(env.action_space.n, size=steps // 4).repeat(4):
        observation, _, *ends, _ = env.step(action)
        seen.append(env.reset()[0] if any(ends) else observation)
        wanted.append(truth())
    found = [np.array([each[name] for each in seen]) for name in seen[0] if seen[0][name].ndim == 1]

    def share(true, track):
        is_right = (np.abs(track[:, :2] / zoom - true[:, :2]).max(1) <= pixels) & (track[:, 2] == 1)
        return np.where(true[:, 2] == 1, is_right, track[:, 2] == 0).mean()

    tracks = {name: np.array([each[name] for each in wanted], float) for name in wanted[0]}
    return {name: max(share(true, each) for each in found) for name, true in tracks.items()}


@pytest.mark.parametrize(
    "look", ["colour", "grey", "stacked", "float", "large", "textured", "noisy"]
)
def test_objects_are_tracked_and_the_counter_is_not(look):
    game = Court(look)
    env = rw.skills.TrackObjects(game)
    shapes = sorted(space.shape for space in env.observation_space.values())
    assert shapes[:3] == [(3,)] * 3
    assert len(shapes) <= 4
    shares = shares_within(env, game.truth, 600, 1, zoom=3 if look == "large" else 1)
    assert min(shares.values()) > 0.97, shares
    if look != "textured":  # where nothing says what is behind a coin
        (coins,) = (each for each in env.step(1)[0].values() if each.ndim == 2)
        assert coins[:, 2].tolist() == game.coins.tolist()


@pytest.mark.parametrize("name", ["Breakout", "Pushing"])
def test_our_games_give_their_objects_from_their_pixels(name):
    game, twin = getattr(rw.envs, f"Pixel{name}")(), getattr(rw.envs, f"Object{name}")()
    env = rw.skills.TrackObjects(game)

    def objects():
        return {k: np.array(v) for k, v in twin.observe(game._episode.state).items()}

    def singles():
        return {name: place for name, place in objects().items() if place.ndim == 1}

    assert min(shares_within(env, singles, 300, 0.5).values()) > 0.97
    assert (
        len(env.observation_space) == 3
    )  # and the spare lives, which look like the ball, are none
    if name == "Breakout":
        while objects()["Block"][:, 2].all():  # follow the ball
            seen = objects()
            tracked, _, ended, *_ = env.step(2 + (seen["Ball"][1] > seen["Paddle"][1]))
            tracked = env.reset()[0] if ended else tracked
        np.testing.assert_array_equal(tracked["C"], objects()["Block"])


def test_a_tracker_is_saved_drawn_and_given_to_any_agent():
    played = rw.collect("random", Court(), steps=1200, seed=0)
    tracker = rw.skills.Tracker.fit(played)
    tracker.save("tracker.zip")
    frame = played.observations[50]
    objects, memory = tracker.track(frame)
    np.testing.assert_equal(rw.load("tracker.zip").track(frame), (objects, memory))
    with pytest.raises(rw.RollwrightError, match=r"frames of shape \(64, 80, 3\), not \(64, 80\)"):
        tracker.track(frame[..., 0])

    picture, zoom = tracker.draw(frame, objects), 5
    row, column, _ = (objects["A"] * zoom).astype(int)
    assert tuple(picture[row - 5 * zoom - 1, column]) == tracker.inks()["A"]
    assert tuple(picture[row, column]) == (90, 200, 120)

    env = rw.skills.TrackObjects(Court(), "tracker.zip")
    model = rw.PPO("MlpPolicy", env, n_steps=32, batch_size=32, n_epochs=1).learn(32)
    assert model.last_rollout().observation["A"].shape == (32, 1, 3)


class Static(Court):
    def _frame(self):
        return self.np_random.integers(256, size=(64, 80, 3), dtype=np.uint8)


def test_frames_with_nothing_to_control_give_no_chain():
    with pytest.raises(rw.RollwrightError, match="Watching found no object"):
        rw.skills.discover(Static, max_frames=10_000)
    with pytest.raises(rw.RollwrightError, match=r"(?s)actions control no object.*watch: 2,000"):
        rw.skills.discover(Court(loose=True), max_frames=10_000)
    with pytest.raises(rw.RollwrightError, match="needs images"):
        rw.skills.TrackObjects(gymnasium.make("CartPole-v1"))


@pytest.mark.long
def test_a_chain_plays_from_frames_and_its_report_shows_its_objects(tmp_path):
    chain = rw.skills.Chain(Court, max_frames=10_000)
    assert chain.learn_edge("Action", "A", 2000).is_accepted
    assert chain.frames_used == 2000 + 2000 + 2000 + 1000
    chain.save("chain.zip")
    loaded, game = rw.load("chain.zip"), Court()
    for option, place in ((0, 9), (2, 54)):
        rw.collect(loaded.option("A", option), game, steps=20, seed=0)
        assert game.bats[0] == place

    frame = game.reset(seed=0)[0]
    action, state = loaded.predict(frame)
    assert action in game.action_space
    assert loaded.predict(frame, state)[0] in game.action_space
    with pytest.raises(rw.RollwrightError, match="state must be None, or what predict returned"):
        loaded.predict(np.stack([frame] * 2), state)

    rw.skills.report(chain, "report", 1, video_frames=3)
    for name in ("objects.png", "video.mp4"):
        assert name in (tmp_path / "report/report.html").read_text()
        assert (tmp_path / "report" / name).stat().st_size > 1000


def test_an_atari_id_shows_its_whole_screen_unless_a_protocol_is_named():
    def shape(env_id, **env_kwargs):
        chain = rw.skills.Chain(env_id, env_kwargs=env_kwargs)
        return chain.settings.env_kwargs, chain._spaces.observation.space.shape

    assert shape("ALE/Pong-v5") == ({"protocol": None}, (210, 160, 3))
    assert shape("PongNoFrameskip-v4")[0] == {"protocol": None, "frameskip": 4}
    assert shape("ALE/Pong-v5", protocol="classic")[1] == (4, 84, 84)
