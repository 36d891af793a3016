"""Within a stage: logs, checkpoints and warm starts."""

import csv
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import rollwright as rw
from rollwright.skills.chain import Chain


class Rail(rw.envs.CompiledEnv):
    action_space, max_episode_steps = spaces.Discrete(3), 60
    observation_space = spaces.Dict({"Cart": spaces.Box(-10, 10, (3,))})

    def initial(self, key):
        return jnp.float32(0)

    def advance(self, state, action, key):
        return rw.envs.Outcome((state + action - 1).clip(-10, 10), state / 10)

    def observe(self, state):
        return {"Cart": jnp.array([0, state, 1])}


def rows_of(path):
    with Path(path).open() as file:
        return [{k: v for k, v in row.items() if "time/" not in k} for row in csv.DictReader(file)]


@pytest.mark.parametrize(
    "options",
    [
        {"rollout_frames": (20, 60)},
        pytest.param({"learner": "cmaes", "rollout_frames": 20}, marks=pytest.mark.long),
    ],
    ids=["dqn", "cmaes"],
)
def test_a_stage_that_is_interrupted_resumes_to_the_same_bits_and_rows(options, monkeypatch):
    settings = {"max_frames": 10_000, "options": options}
    whole = rw.skills.discover(Rail(), log_folder="whole", **settings)
    save, stops = Chain.save, {(1, 3), (2, 2)}  # the stage, and the how-manieth checkpoint in it
    counts = {}

    def save_and_die(chain, path):
        save(chain, path)
        if chain._unfinished is not None:
            stage = len(chain._stages)
            counts[stage] = counts.get(stage, 0) + 1
            if (stage, counts[stage]) in stops:
                raise MemoryError

    monkeypatch.setattr(Chain, "save", save_and_die)
    chain = Chain(Rail(), **settings)
    for _ in stops:
        with pytest.raises(MemoryError):
            chain.resume("chain.zip", log_folder="broken")
        chain = rw.load("chain.zip", Rail())
        assert chain._unfinished.frames >= 600
    chain.resume("chain.zip", log_folder="broken")
    assert str(chain) == str(whole)
    np.testing.assert_equal(chain.task_agent.get_parameters(), whole.task_agent.get_parameters())
    for name in ("stage-2-edge.csv", "stage-3-task.csv"):
        assert rows_of(f"broken/{name}") == rows_of(f"whole/{name}")

    edge, task = rows_of("whole/stage-2-edge.csv")[-1], rows_of("whole/stage-3-task.csv")[-1]
    assert float(task["task/max_score"]) >= float(task["task/median_score"]) > 0
    if "learner" not in options:  # the first option is to go left
        assert float(edge["option_0/action_0"]) > 0.8
        assert float(edge["option_1/reward_rate"]) > 0.8


@pytest.mark.long
def test_a_level_starts_from_another_agents_weights():
    first, second = (Chain(Rail(), max_frames=10_000, seed=seed) for seed in (0, 1))
    trained = first.learn_edge("Action", "Cart", 2000).agent
    frozen = {"learner_kwargs": {"learning_rate": 0.0}}
    assert second.learn_edge("Action", "Cart", 8, lesson=frozen, start_from=trained).is_accepted
    with pytest.raises(rw.RollwrightError, match="level's observation space"):
        second.learn_task(512, start_from=trained)
