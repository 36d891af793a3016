"""What runs is what the user's code says now, wherever that code keeps its values."""

import dataclasses
import functools
import gc
import os
import types
from pathlib import Path

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rollwright as rw
from rollwright.compilation import programs
from rollwright.compilation.survey import Survey
from rollwright.settings.hyperparameters import Hyperparameters
from tests.instruments import Recorder, compiling, logged, same_bits, samples, small, small_ppo

PAY = 1.0
DRIVERS = pytest.mark.parametrize("backend", ["compiled", "gymnasium"])


class Wage(rw.envs.CompiledEnv):
    """Pays what a function says, for two steps."""

    observation_space = gymnasium.spaces.Box(0, 9, (1,))
    action_space = gymnasium.spaces.Discrete(2)
    max_episode_steps = 2
    bonus = 0.0

    def __init__(self, pay=lambda: 0.0):
        self.pay = pay

    def initial(self, key):
        return jnp.zeros(1)

    def advance(self, state, action, key):
        return rw.envs.Outcome(state, self.pay() + self.bonus)

    def observe(self, state):
        return state


def recorder(env=None, **settings):
    return rw.Agent(Recorder(n_steps=2), env or Wage(), seed=0, **settings)


def rewards(model):
    return set(samples(model.learn(2))["reward"].ravel().tolist())


# Each gives a function that reads a value, and one that changes it.


def a_global(monkeypatch):
    return lambda: PAY, functools.partial(monkeypatch.setitem, globals(), "PAY")


def a_closure(monkeypatch):
    pay = None

    def change(value):
        nonlocal pay
        pay = value

    def read():
        return pay

    return read, change


def a_nested_attribute(monkeypatch):
    config = types.SimpleNamespace(rewards={"pay": [None]})
    return lambda: config.rewards["pay"][0], functools.partial(config.rewards["pay"].__setitem__, 0)


def a_class_attribute_behind_a_property(monkeypatch):
    class Base:
        rate = None

    class Config(Base):
        pay = property(lambda self: self.rate)

        def __call__(self):
            return self.pay

    return Config(), functools.partial(setattr, Base, "rate")


def a_slot(monkeypatch):
    config = dataclasses.make_dataclass("Config", ["pay"], slots=True)(None)
    return functools.partial(getattr, config, "pay"), functools.partial(setattr, config, "pay")


def an_attribute_that_a_helper_reads(monkeypatch):
    class Base:
        def read(self):
            return helper(self)

    class Experiment(Base):
        def read(self):
            return 1 * super().read()

    def helper(experiment):
        return experiment.pay

    experiment = Experiment()
    return experiment.read, functools.partial(setattr, experiment, "pay")


def an_attribute_by_its_name(monkeypatch):
    config, name = type("Config", (), {})(), "spec"
    return lambda: getattr(config, name), functools.partial(setattr, config, name)


def a_long_list(monkeypatch):
    table = [0.0] * 5000
    return lambda: table[7], functools.partial(table.__setitem__, 7)


def a_module(monkeypatch):
    module = types.ModuleType("my_settings")
    return lambda: module.pay, functools.partial(setattr, module, "pay")


def an_array_in_place(monkeypatch):
    table = np.zeros(3)
    return lambda: jnp.asarray(table)[1], table.fill


def a_jax_array(monkeypatch):
    held = {}
    return lambda: held["pay"], lambda value: held.update(pay=jax.device_put(np.float32(value)))


def a_replaced_function(monkeypatch):
    held = {}
    return lambda: held["f"](), lambda value: held.update(f=lambda: value)  # noqa: PLW0108


def a_jitted_function(monkeypatch):
    read, change = a_closure(monkeypatch)
    return jax.jit(read), change


def a_branch(monkeypatch):
    read, change = a_closure(monkeypatch)
    return lambda: jax.lax.cond(jnp.array(True), read, read), change


def an_environment_variable(monkeypatch):
    return lambda: float(os.environ["PAY"]), lambda value: monkeypatch.setenv("PAY", str(value))


def a_file(monkeypatch):
    return lambda: float(np.loadtxt("pay.txt")), lambda value: np.savetxt("pay.txt", [value])


def a_vast_array(monkeypatch):
    table = np.zeros(2**18)
    return lambda: table[7], table.fill


FREE = [
    *(a_global, a_closure, a_nested_attribute, a_class_attribute_behind_a_property, a_slot),
    *(a_module, an_array_in_place, a_jax_array, a_replaced_function),
    *(an_attribute_that_a_helper_reads, an_attribute_by_its_name),
]
SEEN = [*FREE, a_jitted_function, a_branch]
UNSEEN = [an_environment_variable, a_file, a_vast_array, a_long_list]
USES = {
    "environment": lambda read: recorder(Wage(read)),
    "reward_fn": lambda read: recorder(reward_fn=lambda transition: read()),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
@pytest.mark.parametrize("place", [*SEEN, *UNSEEN])
def test_each_learn_uses_the_value_of_the_moment(place, use, monkeypatch):
    read, change = place(monkeypatch)
    change(3.0)
    assert rewards(model := use(read)) == {3}
    with compiling() as compiled:
        change(5.0)
        assert rewards(model) == {5}
        change(0.0)
        assert rewards(use(read)) == {0}
    assert place in (a_jitted_function, a_branch) or not compiled


def test_a_small_jax_array_counts_by_its_type_and_its_values():
    def key(value):
        return Survey([jax.device_put(value)]).key

    assert key(np.float32(1)) == key(np.float32(1))
    others = np.float32(2), 1.0, np.float32([1]), np.float32(1).view(np.int32), jax.random.key(1)
    assert all(key(other) != key(np.float32(1)) for other in others)


@DRIVERS
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("place", [a_global, a_nested_attribute, an_array_in_place])
def test_a_change_during_learn_holds_from_the_next_rollout(place, use, backend, monkeypatch):
    (read, change), learnt = place(monkeypatch), []
    hooks = {"reward_fn": lambda transition: read()} if use == "reward_fn" else {}
    model = recorder(Wage(read) if use == "environment" else Wage(), backend=backend, **hooks)

    class Raise(rw.callbacks.BaseCallback):
        def _on_rollout_start(self):
            if self.num_timesteps:
                learnt.append(samples(model)["reward"].ravel().tolist())
            change(float(self.num_timesteps))

    change(9.0)
    model.learn(8, Raise())
    assert learnt == [[0, 0], [2, 2], [4, 4]]


@pytest.mark.parametrize("place", [a_global, a_file])
def test_evaluation_collection_and_stepping_by_hand_follow_too(place, monkeypatch):
    read, change = place(monkeypatch)
    change(1.0)
    model = recorder(env := Wage(read))
    for pay in (2.0, 3.0):
        change(pay)
        assert rw.evaluate(model, episodes=1).mean == 2 * pay
        change(pay + 10)
        assert rw.collect("random", env, steps=1).rewards.tolist() == [pay + 10]
        change(pay + 20)
        assert rw.evaluate("random", env, episodes=1).mean == 2 * pay + 40
    env.reset()
    env.bonus = 0.5
    assert env.step(0)[1] == 23.5


def test_the_attributes_and_methods_of_shipped_classes_count(monkeypatch):
    def spin():
        model = recorder(rw.envs.MountainCar())
        return samples(model.learn(2))["next_observation"][0, 0, 1]

    usual = spin()
    monkeypatch.setattr(
        rw.envs.MountainCar, "advance", lambda _, state, *__: rw.envs.Outcome(state, 0)
    )
    assert (usual != 0, spin()) == (True, 0)

    assert logged(small_ppo(), 64).column("train/policy_gradient_loss") != [-7]
    monkeypatch.setattr(rw.objectives.Clip, "__call__", lambda _, sample: 0 * sample.ratio + 7)
    assert logged(small_ppo(), 64).column("train/policy_gradient_loss") == [-7]


def test_a_callback_that_shapes_rewards_is_traced_only_when_its_weight_changes():
    traced = []

    class Shaping(rw.callbacks.BaseCallback):
        weight = 1.0

        def reward(self, transition):
            traced.append(self.weight)
            return self.weight

        def _on_step(self):
            self.weight = 1.0 + (self.n_calls > 10)

    shaping = Shaping()
    assert samples(recorder(reward_fn=shaping.reward).learn(40, shaping))["reward"].min() == 2
    assert len(traced) < 10  # of 40 steps


def test_settings_that_differ_only_in_which_were_given_are_traced_alike():
    class Mine(rw.learners.PPO):
        pass

    learners = Mine(), Mine(gamma=0.5), Mine(clip_range=0.2)
    keys = [Survey([Hyperparameters(each).structure.value]).key for each in learners]
    assert keys[0] == keys[1] == keys[2]


def test_a_generic_function_is_traced_only_when_an_implementation_changes():
    @functools.singledispatch
    def pay(transition):
        return 1.0

    assert Survey([pay]).complete  # or it would be traced again at each learn
    assert samples(recorder(reward_fn=pay).learn(2))["reward"].max() == 1
    pay.register(tuple, lambda transition: 2.0)
    assert samples(recorder(reward_fn=pay).learn(2))["reward"].max() == 2


def test_a_curriculum_compiles_nothing_and_keeps_little():
    model, seen = recorder(env := Wage()), []
    model.learn(2)

    def harder(local, _):
        seen.append((local["rewards"].item(), local["dones"].item()))
        env.bonus, env.max_episode_steps = len(seen) / 4, 1 + len(seen) % 2 * 99
        return True

    with compiling() as compiled:
        model.learn(40, harder)
    assert seen[1:] == [(step / 4, step % 2 == 0) for step in range(1, 40)]
    assert not compiled


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="counts Linux's memory maps")
def test_only_the_latest_programs_are_kept(monkeypatch):
    def maps_after(powers):
        for power in powers:  # each is another program
            recorder(reward_fn=lambda t, power=power: (t.reward + 2) ** power).learn(2)
        gc.collect()
        return Path("/proc/self/maps").read_bytes().count(b"\n")

    first = recorder(reward_fn=lambda transition: transition.reward + 4).learn(2)
    with monkeypatch.context() as patch:
        patch.setattr(programs, "_MOST_OPERATIONS", 1000)
        full = maps_after([2, 3, 4, 5])
        later = maps_after([6, 7, 8, 9])
    assert later - full < (maps_after([10, 11]) - later) / 2
    assert rewards(first) == {4}  # whose program was dropped


class Dice(Wage):
    def initial(self, key):
        return jnp.zeros(1) + self.np_random.random()


class Counting:
    calls = 0

    def __call__(self, *_):
        self.calls += 1
        return 1 / self.calls


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: recorder(reward_fn=Counting()), "Counting gives another result each time"),
        (lambda: recorder(reward_fn=lambda t: np.random.rand()), "lambda> gives another result"),
        (lambda: recorder(Wage(np.random.default_rng(0).random)), "Wage gives another result"),
        (lambda: recorder(Dice()), "Dice gives another result"),
        (lambda: small_ppo(learning_rate=Counting()), "schedule Counting .* from a callback"),
    ],
)
def test_code_that_would_run_only_once_is_refused(make, message):
    with pytest.raises(rw.RollwrightError, match=message):
        make().learn(2)


def test_so_is_a_step_that_assigns_an_attribute():
    class Tally(Wage):
        def advance(self, state, action, key):
            self.bonus += 1
            return super().advance(state, action, key)

    with pytest.raises(rw.RollwrightError, match=r"Tally.bonus is assigned .* in the state"):
        recorder(Tally()).learn(2)


def test_a_function_may_call_back_into_python():
    first, second = [], []
    for log in (first, second):

        def pay(log=log):
            jax.debug.callback(lambda: log.append(1))
            return 1.0

        recorder(Wage(pay)).learn(4)
    assert (len(first), len(second)) == (4, 4)


@DRIVERS
def test_a_schedule_whose_state_changes_is_followed_and_saved(backend):
    state = {"rate": 1e-3}

    def halve(local, _):
        state["rate"] /= 1 + (local["self"].num_timesteps % 64 == 4)
        return local["self"].num_timesteps < 160

    model = small_ppo(learning_rate=lambda _: state["rate"], backend=backend)
    assert logged(model, 256, callback=halve).column("train/learning_rate") == pytest.approx(
        [5e-4, 2.5e-4]
    )
    model.save("agent")
    assert rw.load("agent").learning_rate(0.0) == 1.25e-4


class Creep(Wage):
    max_episode_steps, stride = None, 0.25

    def initial(self, key):
        return jnp.array([0])

    def advance(self, state, action, key):
        return rw.envs.Outcome(state + self.stride, 0.0)


@DRIVERS
def test_a_state_takes_the_type_that_stepping_gives_it(backend):
    def places(model):
        rollout = samples(model.learn(2, reset_num_timesteps=False))
        return rollout["next_observation"].ravel().tolist()

    assert places(recorder(Creep(), backend=backend)) == [0.25, 0.5]
    model = recorder(Creep(), backend=backend)
    for stride, expected in [(1, [1, 2]), (0.25, [2.25, 2.5]), (1, [3.5, 4.5])]:
        model.get_env().set_attr("stride", stride)
        assert places(model) == expected


@pytest.mark.parametrize("limit", [-1, 2**31, 2**40])
def test_no_limit_and_a_vast_one_cut_nothing(limit):
    env = Wage()
    env.max_episode_steps = limit
    assert not samples(recorder(env).learn(2))["truncated"].any()
    env.reset()
    assert not env.step(0)[3]


def test_a_family_of_tasks_is_asked_again(monkeypatch):
    def family(key):
        task = Wage()
        task.bonus, task.luck = PAY, jax.random.uniform(key)
        return task

    sizes = {"net_arch": [], "lstm_hidden_size": 2}
    model = rw.RL2("MlpGruPolicy", family, episodes_per_trial=1, policy_kwargs=sizes, seed=0)
    for pay in (1.0, 3.0):
        monkeypatch.setitem(globals(), "PAY", pay)
        assert rw.evaluate(model, episodes=1).mean == 2 * pay


class Reach(Wage):
    observation_space = gymnasium.spaces.Dict(
        achieved_goal=Wage.observation_space, desired_goal=Wage.observation_space
    )

    def observe(self, state):
        return {"achieved_goal": state, "desired_goal": state + 1}

    def compute_reward(self, achieved, desired, info):
        return self.bonus + PAY + 0 * achieved[0]


def test_hindsight_judges_by_the_environment_as_it_is(monkeypatch):
    def most(networks, batch):
        return 0.0, {"most": batch.reward.max()}

    model = small("DQN", env := Reach(), replay="hindsight", extra_loss=most, learning_starts=4)
    for env.bonus, pay in [(1.0, 1.0), (2.0, 1.0), (2.0, 5.0)]:
        monkeypatch.setitem(globals(), "PAY", pay)
        assert logged(model, 16, log_every=16).column("train/most") == [env.bonus + pay]
        assert model.replay_buffer.sample(32).reward.max() == env.bonus + pay


def test_a_buffer_of_your_own_follows_its_parts():
    class Into(rw.replay.Keeper):
        slot = 0

        def slots(self, offer, key):
            return 0 * offer.oldest + Into.slot

    buffer = rw.replay.Buffer(Wage.observation_space, Wage.action_space, 2, replay=Into())
    for reward, Into.slot in enumerate([0, 0, 1, 0]):
        buffer.add(np.zeros(1), 0, reward, np.zeros(1), False)
    assert sorted(buffer.transitions().reward) == [2, 3]


def test_predict_follows_an_activation(monkeypatch):
    model = small_ppo("Pendulum-v1", policy_kwargs={"activation_fn": lambda x: PAY * x})
    before = model.predict(np.ones(3), deterministic=True)[0]
    monkeypatch.setitem(globals(), "PAY", 2.0)
    assert model.predict(np.ones(3), deterministic=True)[0] == pytest.approx(4 * before)


def test_a_derivative_of_your_own_is_followed(monkeypatch):
    @jax.custom_jvp
    def scaled(value):
        return value

    scaled.defjvp(lambda primals, tangents: (primals[0], PAY * tangents[0]))
    model = small_ppo(objective=lambda sample: scaled(sample.gain), vf_coef=0.0)
    for pay, moves in [(0.0, False), (1.0, True)]:
        monkeypatch.setitem(globals(), "PAY", pay)
        assert same_bits(small_ppo(), model.learn(64)) != moves


def test_an_option_in_the_users_xla_flags_is_not_overridden(monkeypatch):
    tuning = programs._tuning.__wrapped__
    assert "xla_cpu_multi_thread_eigen" in tuning("tiny")
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_multi_thread_eigen=true")
    assert "xla_cpu_multi_thread_eigen" not in tuning("tiny")
    assert "xla_cpu_scheduler_type" in tuning("tiny")
