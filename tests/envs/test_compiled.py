import gymnasium as gym
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rollwright as rw
from tests.instruments import CompiledCounter, Recorder, logged, recorded, samples, small_ppo


def test_auto_takes_the_twin_of_an_id_but_never_swaps_an_object():
    assert small_ppo().backend == "compiled"
    assert small_ppo(backend="gymnasium").backend == "gymnasium"
    assert small_ppo(env_kwargs={"sutton_barto_reward": True}).backend == "gymnasium"
    assert small_ppo(gym.make("CartPole-v1")).backend == "gymnasium"
    assert small_ppo(rw.make_vec_env("CartPole-v1", 2)).backend == "compiled"


def test_a_registered_compiled_environment_is_compiled_with_its_limit():
    gym.register("CompiledCounter-v0", CompiledCounter, max_episode_steps=2)
    model = rw.Agent(Recorder(n_steps=4), "CompiledCounter-v0").learn(4)
    assert model.backend == "compiled"
    assert samples(model)["truncated"].ravel().tolist() == [False, True, False, True]


def test_a_changed_attribute_takes_effect():
    model = rw.Agent(Recorder(n_steps=6), CompiledCounter(3))
    assert logged(model, 6).column("rollout/ep_len_mean") == [3]
    model.get_env().set_attr("length", 2)
    assert logged(model, 6).column("rollout/ep_len_mean") == [2]


def test_a_wrong_observation_shape_is_named():
    class Wide(CompiledCounter):
        def observe(self, state):
            return jnp.zeros(2)

    with pytest.raises(rw.RollwrightError, match=r"observation has shape \(2,\).*\(1,\)"):
        recorded(Wide(), 4)


def test_python_control_flow_is_blamed_on_its_method():
    class Branching(CompiledCounter):
        def advance(self, state, action, key):
            return rw.envs.Outcome(state, 1.0 if action else 0.0)

    with pytest.raises(rw.RollwrightError, match=r"Branching\.advance failed to compile"):
        recorded(Branching(), 4)


def test_random_keys_may_live_in_the_state_across_a_checkpoint():
    class Keyed(CompiledCounter):
        def initial(self, key):
            return {"key": key}

        def advance(self, state, action, key):
            return rw.envs.Outcome({"key": jax.random.split(state["key"])[0]}, 0.0)

        def observe(self, state):
            return jax.random.uniform(state["key"], (1,))

    learner = Recorder(n_steps=6)
    rw.Agent(learner, Keyed(), seed=0).learn(6, rw.callbacks.StopAtStep(3)).save("half")
    resumed = rw.load("half", Keyed(), learner=learner).resume()
    np.testing.assert_array_equal(
        samples(resumed)["observation"], recorded(Keyed(), 6)["observation"]
    )


def test_gymnax_timeouts_are_truncations_with_the_true_last_observation():
    env, params = gymnax.make("MountainCar-v0")
    rollout = recorded((env, params.replace(max_steps_in_episode=4)), 8, n_envs=2)
    assert rollout["truncated"][:, 0].tolist() == [False, False, False, True] * 2
    assert not rollout["terminated"].any()
    speed, next_speed = rollout["observation"][..., 1], rollout["next_observation"][..., 1]
    assert (next_speed[3] < next_speed[2]).all()  # still gathering speed
    assert (speed[4] == 0).all()


def test_gymnax_terminations_stay_terminations_and_ppo_learns():
    pair = gymnax.make("CartPole-v1")
    rollout = recorded(pair, 30)
    assert rollout["terminated"].any()
    assert not rollout["truncated"].any()
    model = rw.PPO("MlpPolicy", pair, n_envs=8, n_steps=256, seed=0).learn(20_000)
    assert model.backend == "compiled"
    assert rw.evaluate(model).mean > 150


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("CartPole-v1", {"n_envs": 1e9}, "n_envs must be at most 4,194,304"),
        ("Blackjack-v1", {"n_envs": 1e6}, "at most 16,384 for environments that are not compiled"),
        ("CartPole-v1", {"n_envs": 1e4, "backend": "subprocess"}, "at most 1,024 with a process"),
        ("CartPole-v1", {"env_kwargs": {"frame_stack": 1e9}}, "frame_stack must be at most"),
        ("rollwright/BitFlipping-v0", {"env_kwargs": {"n_bits": 1e9}}, "n_bits must be at most"),
        ("rollwright/Bandit-v0", {"env_kwargs": {"arms": 1e9}}, "arms must be at most"),
        ("rollwright/Bandit-v0", {"env_kwargs": {"arms": 5, "chances": [1]}}, "for each arm"),
        ("rollwright/Bandit-v0", {"env_kwargs": {"chances": []}}, "for each arm"),
        ("rollwright/PointNavigation-v0", {"env_kwargs": {"goal": "up"}}, "two numbers"),
    ],
)
def test_sizes_that_cannot_be_meant_are_refused_before_anything_is_made(env, settings, message):
    with pytest.raises(rw.RollwrightError, match=message):
        rw.make_vec_env(env, **settings)


def test_the_classes_of_environments_within_are_named():
    assert rw.envs.SlimeVolley()._nested_classes() == "SlimeVolley/SlimeVolleyGame"


def test_a_state_of_python_numbers_serves_gymnasium_too():
    env = CompiledCounter()
    assert env.reset()[0].tolist() == [0]
    assert env.step(0)[0].tolist() == [1]


class Paid(CompiledCounter):
    """Pays `pay` and every bonus at each step."""

    def __init__(self):
        super().__init__()
        self.pay, self.bonuses, self.module = 1.0, [], jnp

    def advance(self, state, action, key):
        return super().advance(state, action, key)._replace(reward=self.pay + sum(self.bonuses))

    def add_bonus(self, bonus):
        self.bonuses.append(bonus)
        return len(self.bonuses)

    def double(self):
        self.pay *= 2

    def draw_bonus(self):
        self.bonuses.append(self.np_random.uniform())
        return sum(self.bonuses)


def rewards_in(model):
    return samples(model.learn(12, reset_num_timesteps=False))["reward"][-1].tolist()


def test_a_change_reaches_only_the_chosen_copies():
    model = rw.Agent(Recorder(n_steps=6), paid := Paid(), n_envs=2).learn(12)
    env = model.get_env()
    env.set_attr("pay", 5.0, indices=-1)
    assert (env.get_attr("pay"), paid.pay, rewards_in(model)) == ([1, 5], 1, [1, 5])
    assert env.env_method("add_bonus", 10.0, indices=0) == [1]
    assert env.env_method("add_bonus", 100.0) == [2, 1]
    assert rewards_in(model) == [111, 105]
    assert rw.evaluate(model, episodes=2).returns.tolist() == [333, 315]


def test_copies_that_end_up_alike_stay_compiled():
    model = rw.Agent(Recorder(n_steps=6), paid := Paid(), n_envs=2).learn(12)
    env = model.get_env()
    for index in range(2):
        env.set_attr("pay", 2.0, index)
    assert (rewards_in(model), model.backend) == ([2, 2], "compiled")
    assert env.env_method("spoil", "reward", 0, 3.0, indices=1) == [3]
    paid.pay = 7.0
    assert (rewards_in(model), model.backend) == ([7, 7], "compiled")
    assert rw.evaluate(model, episodes=2).returns.tolist() == [21, 21]


def test_a_method_that_draws_gives_each_copy_its_own_draw():
    model = rw.Agent(Recorder(n_steps=6), Paid(), n_envs=2)
    first, second = model.get_env().env_method("draw_bonus")
    assert first != second
    assert [len(bonuses) for bonuses in model.get_env().get_attr("bonuses")] == [1, 1]
    assert rewards_in(model) == pytest.approx([1 + first, 1 + second])


def test_an_episode_goes_on_when_one_copy_is_changed_in_the_middle_of_it():
    def change(values, _):
        if model.num_timesteps == 2:
            model.get_env().set_attr("length", 5, indices=0)

    model = rw.Agent(Recorder(n_steps=6), CompiledCounter(), n_envs=2)
    episodes = logged(model, 12, callback=change).episodes
    assert samples(model)["observation"][..., 0].T.tolist() == [[0, 1, 2, 3, 4, 0], [0, 1, 2] * 2]
    assert not samples(model)["truncated"].any()
    assert [(each.env, each.reward) for each in episodes] == [(1, 3), (0, 5), (1, 3)]


def test_a_factory_that_makes_different_environments_gets_each_played():
    def factory():
        return CompiledCounter(next(lengths))

    lengths = iter([2, 3, 2, 3, 3, 3])
    assert recorded(factory, 6, n_envs=2)["terminated"].sum(0).tolist() == [3, 2]
    with pytest.raises(rw.RollwrightError, match="each new CompiledCounter differs"):
        rw.make_vec_env(factory, 2, backend="compiled")
    assert rw.Agent(Recorder(n_steps=6), factory, n_envs=2).backend == "compiled"


def test_one_copys_state_can_be_read_set_and_reset():
    env = rw.make_vec_env(CompiledCounter, 2, env_kwargs={"length": 9})
    env.reset()
    env.set_attr("state", 5, indices=0)
    assert env.step([0, 0])[0].ravel().tolist() == env.get_attr("state") == [6, 1]
    env.env_method("reset", indices=1, options={"start": 3})
    assert env.step([0, 0])[0].ravel().tolist() == [7, 4]


@pytest.mark.parametrize("backend", ["compiled", "gymnasium"])
def test_what_a_method_changes_is_saved_and_evaluated(backend, monkeypatch):
    monkeypatch.setitem(gym.registry, "Paid-v0", gym.envs.registration.EnvSpec("Paid-v0", Paid))
    model = rw.Agent(Recorder(n_steps=6), "Paid-v0", n_envs=2, backend=backend)
    model.get_env().env_method("double")
    model.get_env().env_method("add_bonus", 10.0, indices=1)
    model.save("model")
    loaded = rw.load("model", learner=Recorder)
    assert rewards_in(loaded) == [2, 12]
    assert rw.evaluate(loaded, episodes=2).returns.tolist() == [6, 36]


def test_a_change_reaches_the_environment_inside_a_seat():
    env = rw.RARL("MlpPolicy", "Pendulum-v1", n_envs=2).get_env()
    env.set_attr("g", 2.0)
    assert env.get_attr("env")[0].gravity == 2
    with pytest.raises(rw.RollwrightError, match="must go to all of them"):
        env.set_attr("g", 3.0, indices=0)


def test_the_rate_counts_only_the_steps_of_this_call():
    model = rw.Agent(Recorder(n_steps=6), CompiledCounter())
    model._engine.run.num_timesteps = 6 * 10**12  # as SB3's file gives them: with no time
    rows = logged(model, 6, reset_num_timesteps=False)
    assert rows.column("time/fps")[0] == pytest.approx(6 / model._engine.run.seconds, abs=1)
