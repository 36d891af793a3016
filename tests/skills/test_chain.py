import dataclasses
import importlib
import itertools

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces

import rollwright as rw
from rollwright.cli.main import main
from tests.fixtures import facts


class Slider(gymnasium.Env):
    """Python steps it. The actions slide a cart, unless it is `loose`; a fly goes its own way."""

    action_space = spaces.Discrete(3, start=-1)
    observation_space = spaces.Dict({name: spaces.Box(-50, 50, (3,)) for name in ("Cart", "Fly")})

    def __init__(self, loose=False, pay=1.0):
        self.loose, self.pay, self.frames = loose, pay, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cart, self.fly, self.heading, self.age = 0, 0, 1, 0
        return self._seen(), {}

    def step(self, action):
        assert action in self.action_space
        self.frames, self.age = self.frames + 1, self.age + 1
        self.heading *= -1 if self.np_random.random() < 0.15 else 1
        self.fly = np.clip(self.fly + self.heading, -10, 10)
        self.cart = np.clip(self.cart + (-self.heading if self.loose else action), -10, 10)
        return self._seen(), self.pay * max(self.cart, 0) / 10, False, self.age == 60, {}

    def _seen(self):
        return {"Cart": np.float32([0, self.cart, 1]), "Fly": np.float32([1, self.fly, 1])}


class Nudging(rw.envs.ObjectPushing):
    """Short games that start with the gripper near the block, so that contacts come soon."""

    max_episode_steps = 25

    def __init__(self, render_mode=None):
        super().__init__(render_mode=render_mode)
        del self.observation_space.spaces["Target"]  # it never moves, so would only be waited for

    def observe(self, state):
        return {name: place for name, place in super().observe(state).items() if name != "Target"}

    def initial(self, key):
        floor = super().initial(key)
        sides = jax.numpy.array([(-8, 0), (8, 0), (0, -8), (0, 8)])
        return floor._replace(
            gripper=floor.block + jax.random.choice(jax.random.fold_in(key, 1), sides)
        )


gymnasium.register("Nudging-v0", Nudging)


def last_place(policy, env, steps=20):
    return rw.collect(policy, env, steps=steps, seed=0).next_observations["Cart"][-1, 1]


@pytest.mark.long
def test_the_pushing_game_from_the_command_line(tmp_path, capsys):
    command = ["discover", "Nudging-v0", "--out", "run", "--max-frames", "7e4"]
    main([*command, "--edge", "Action", "Gripper"])
    assert rw.load("run/chain.zip").edges == [("Action", "Gripper")]
    main([*command, "--video-frames", "5", "--episodes", "1"])
    assert "Found Action → Gripper, Gripper → Block" in capsys.readouterr().out
    page = (tmp_path / "run/report.html").read_text()
    for name in ("graph.png", "frames.png", "scores.png", "edge-1.png", "edge-2.png", "video.mp4"):
        assert name in page
        assert (tmp_path / "run" / name).stat().st_size > 1000
    with pytest.raises(SystemExit):
        main([*command, "--seed", "1"])
    assert "whose seed is 0, not 1" in capsys.readouterr().err

    chain, env = rw.load("run/chain.zip"), Nudging()
    assert 69_000 < chain.frames_used <= 70_000

    def pushes(chain):
        """The block's mean travel under each option."""
        steps = chain.skill("Block").modes
        runs = (
            rw.collect(chain.option("Block", i), env, steps=400, n_envs=4, seed=0) for i in range(4)
        )
        moves = [
            (run.next_observations["Block"] - run.observations["Block"]).sum(0) for run in runs
        ]
        return (moves * steps).sum(1) / 8

    assert pushes(chain).min() > 5
    # The block's options reach the game only through the gripper's.
    gripper = chain.skill("Gripper").agent
    gripper.set_parameters({name: 0 * array for name, array in gripper.get_parameters().items()})
    assert np.sort(pushes(chain))[-2] <= 0
    with pytest.raises(rw.RollwrightError, match="Gripper cannot change, since Block needs them"):
        chain.learn_edge("Action", "Gripper")


def chaser(level):
    """A linear policy that slides towards the target."""
    agent, names = rw.skills.CMAES(level), list(level.observation_space)
    weights = np.zeros((3 * len(names) + 1, 3))
    weights[3 * names.index("offset") + 1] = (-1, 0, 1)
    agent._take(weights.ravel())
    return agent


@pytest.mark.long
def test_a_host_game_counts_every_frame_resumes_and_hides_its_reward_from_options():
    env = Slider()
    quick = {"gamma": 0.9, "n_steps": 128, "learning_rate": 2e-3}
    chain = rw.skills.Chain(env, max_frames=11_500, task={"learner_kwargs": quick})
    skill = chain.learn_edge("Action", "Cart", 2000)
    assert chain.frames_used == env.frames
    assert skill.modes[:, 1].round().tolist() == [-1, 0, 1]
    assert [last_place(chain.option("Cart", index), Slider()) for index in range(3)] == [-10, 0, 10]
    level = chain.level("Action", "Cart")
    level.game = Slider(pay=1e6)
    assert rw.collect("random", level, steps=300, seed=0).rewards.max() == 2

    # Chasing the fly earns an option's reward, but changes nothing that the fly does.
    (fly,) = chain._explore("Cart", "Fly", "behaviour").hypotheses
    assert fly.p_value > 1e-3
    near = dataclasses.replace(fly, determiner="proximity_velocity", reach=3.0)
    lesson = chain.settings.options
    agent = chaser(chain._game.level(chain._graph.edge_course(near, None, lesson)))
    result = chain._learn(near, None, lesson, None, agent).trial
    assert result.active_rates.sum() > 1.5 * result.random_rates.sum()
    assert not result.is_passed

    chain.save("first.zip")
    with pytest.raises(rw.RollwrightError, match="Pass env="), pytest.warns(match="too few"):
        rw.load("first.zip").resume()
    loaded = rw.skills.Chain.load("first.zip", Slider())
    assert loaded.skill("Cart").odds_ratio == skill.odds_ratio
    with pytest.warns(UserWarning, match="too few frames to try .* Cart → anything"):
        chain.resume(), loaded.resume()
    assert chain.edges == [("Action", "Cart")]
    assert chain.frames_used == env.frames <= 11_500
    np.testing.assert_equal(chain.task_agent.get_parameters(), loaded.task_agent.get_parameters())
    chain.save("whole.zip")
    assert rw.evaluate(rw.load("whole.zip"), Slider(), 3, seed=0).mean > 40  # of at most 55.5

    seen = Slider().reset(seed=0)[0]
    action, state = chain.predict(seen)
    assert action in env.action_space
    batch = {name: np.stack([place] * 2) for name, place in seen.items()}
    assert chain.predict(batch)[0].shape == (2,)
    with pytest.raises(rw.RollwrightError, match="state must be None, or what predict returned"):
        chain.predict(batch, state)


def test_a_lone_option_beyond_a_contact_leaves_the_task_its_choice():
    chain = rw.load(facts.FOLDER / "format-1/chain.zip")
    first = chain._graph.edges["Gripper"]

    def beyond(parent, target, modes):
        kept = type(first.hypothesis.modes)._make(each[:modes] for each in first.hypothesis.modes)
        changes = {"parent": parent, "target": target, "determiner": "proximity", "modes": kept}
        hypothesis = dataclasses.replace(first.hypothesis, **changes)
        chain._record(dataclasses.replace(first, hypothesis=hypothesis))
        return chain._graph.top

    assert chain.task_agent is not None
    assert beyond("Gripper", "Block", 1) == "Block"
    assert chain.task_agent is None  # it chose among the gripper's options
    assert beyond("Block", "Target", 1) == "Block"
    assert beyond("Block", "Target", 2) == "Target"


@pytest.mark.long
def test_an_option_learns_a_place_by_hindsight():
    chain = rw.skills.Chain(Slider, max_frames=10_000)
    edge = chain.learn_edge("Action", "Cart", 4000, parameter="position")
    assert edge.is_accepted
    for column in (-7, 2, 9):
        assert last_place(chain.option("Cart", (0, column)), Slider()) == pytest.approx(
            column, abs=2
        )
    assert chain.level().action_space == spaces.Box(-1, 1, (2,))


@pytest.mark.long
def test_evolved_options_are_held_until_their_reward_under_attention():
    lesson = {"learner": "cmaes", "rollout_frames": (10, 20)}
    chain = rw.skills.Chain(
        Slider, max_frames=10_000, options=lesson, task={"encoder": "attention"}
    )
    edge = chain.learn_edge("Action", "Cart", 6000)
    assert edge.is_accepted
    assert len(edge.agent.fitnesses) == 30 + 15

    level = chain.level(hold=True)
    level.reset(seed=0)
    masks = [level.step(2)[-1]["action_mask"].tolist() for _ in range(17)]
    # A step to the right releases it at once. At the wall it is held, until its patience ends.
    assert [(mask, len(list(run))) for mask, run in itertools.groupby(masks)] == [
        ([1, 1, 1], 10), ([0, 0, 1], 5), ([1, 1, 1], 1), ([0, 0, 1], 1),
    ]  # fmt: skip

    task = chain.learn_task(1024, lesson={"rollout_frames": (8, 32)})
    assert [each["l"] for each in task.ep_info_buffer][::16] == [8] * 4 + [32]
    chain.save("chain.zip")
    runs = [
        rw.collect(each, Slider(), steps=50, seed=0, deterministic=True)
        for each in (chain, rw.load("chain.zip"))
    ]
    assert runs[0].actions.tolist() == runs[1].actions.tolist()

    # An agent that is passed in keeps its own network, whatever the lesson's encoder.
    own = rw.PPO("MlpPolicy", chain.level())
    chain.learn_task(agent=own)
    chain.save("own.zip")
    np.testing.assert_equal(rw.load("own.zip").task_agent.get_parameters(), own.get_parameters())
    with pytest.raises(rw.RollwrightError, match="is not trained, so it takes no frames"):
        chain.learn_task(1024, agent=own)
    with pytest.raises(rw.RollwrightError, match="needs both its parent and its target"):
        chain.level("Action")


def test_attention_ignores_the_order_of_a_group_and_relates_objects():
    space = spaces.Dict({"one": spaces.Box(0, 9, (3,)), "many": spaces.Box(0, 9, (5, 3))}, seed=0)
    encode, seen = rw.skills.ObjectAttention(space, jax.random.key(0)), space.sample()
    encode = jax.jit(encode.__call__)
    np.testing.assert_allclose(
        encode(seen), encode({**seen, "many": seen["many"][::-1]}), atol=1e-5
    )
    assert (encode(seen) != encode({**seen, "one": 9 - seen["one"]})).all()


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("CartPole-v1", "needs an object environment.*These observations are Box"),
        ("Pendulum-v1", "These actions are Box"),
        ("rollwright/BitFlipping-v0", "But 'achieved_goal' is MultiBinary"),
        (Slider(loose=True), "The actions control no object"),
    ],
)
def test_no_chain_is_made_up(env, message):
    with pytest.raises(rw.RollwrightError, match=message):
        rw.skills.discover(env, max_frames=10_000)


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ({"learner_kwargs": {"gama": 0.9}}, "Did you mean 'gamma'"),
        ({"learner": "td3"}, "td3 needs Box actions"),
        ({"learner": "cmaes", "encoder": "attention"}, "takes no encoder"),
    ],
)
def test_a_mistake_in_the_last_stage_is_found_before_the_first(task, message):
    env = Slider()
    with pytest.raises(rw.RollwrightError, match=message):
        rw.skills.discover(env, task=task)
    assert env.frames == 0


class Rightwards(rw.learners.PPO):
    """It always runs the option that is last."""

    def act(self, networks, situation, key):
        return super().act(networks, situation, key)._replace(action=2)


class Tally(rw.Learner):
    """It has no networks, and counts its updates by `stride`."""

    stride: float = 1.0

    def init(self, observation_space, action_space, key):
        return jax.numpy.zeros(()), None

    def act(self, networks, situation, key):
        return rw.Decision(2)

    def update(self, networks, state, rollout, key, progress):
        return rw.Update(networks + self.stride, state, {})


@pytest.mark.long
def test_a_level_takes_any_learner_and_asks_for_it_again():
    task = {"learner": Tally, "learner_kwargs": {"stride": 0.5, "n_steps": 8, "n_envs": 1}}
    chain = rw.skills.Chain(Slider, max_frames=10_000, task=task)
    chain.learn_edge(
        "Action", "Cart", 6000, lesson={"learner": "cmaes", "rollout_frames": (10, 20)}
    )
    assert chain.learn_task(64).networks == 64 / 8 * 0.5
    chain.save("chain.zip")
    with pytest.raises(rw.RollwrightError, match="Tally"):
        rw.load("chain.zip")
    assert rw.load("chain.zip", task=task).task_agent.networks == 4
    loaded = rw.load("chain.zip", Slider, code={"task": {"learner": Tally}})
    assert last_place(loaded, Slider()) == 10
    with pytest.raises(rw.RollwrightError, match=r"options= or task=.*learner \(Tally\)"):
        loaded.learn_task(64)

    variant = chain.learn_task(512, lesson={"learner": Rightwards, "learner_kwargs": {}})
    assert (variant.batch_size, variant.ent_coef) == (128, 0.1)  # as PPO has on this level
    assert last_place(chain, Slider()) == 10


def test_the_command_takes_a_learner_of_your_own_and_resumes_only_with_that(tmp_path, capsys):
    (tmp_path / "for_levels.py").write_text(
        "import rollwright as rw\nclass Mine(rw.learners.DQN): pass\nclass Other(Mine): pass"
    )

    def complaint(name):
        options = f"{{learner: 'for_levels:{name}'}}"
        command = ["discover", "Nudging-v0", "--out", "run", "--options", options]
        with pytest.raises(SystemExit):
            main([*command, "--edge", "Ghost", "Block"])
        return capsys.readouterr().err

    assert "Absent" in complaint("Absent")
    options = {"learner": importlib.import_module("for_levels").Mine}
    (tmp_path / "run").mkdir(exist_ok=True)
    rw.skills.Chain("Nudging-v0", options=options).save("run/chain.zip")
    assert "holds a chain whose options is" in complaint("Other")
    assert "Ghost" in complaint("Mine")  # so it got as far as the edge


def test_an_agents_class_names_a_levels_learner_but_its_subclass_would_lose_its_code():
    class Mine(rw.PPO):
        pass

    chain = rw.skills.Chain(Slider, options={"learner": rw.skills.CMAES}, task={"learner": rw.PPO})
    assert (chain.settings.options.learner, chain.settings.task.learner) == ("cmaes", "ppo")
    with pytest.raises(rw.RollwrightError, match=r"subclass rw\.learners\.PPO instead"):
        rw.skills.Chain(Slider, task={"learner": Mine})
