"""Collecting in pieces, and at a pace."""

import time

import gymnasium as gym
import numpy as np
import pytest

import rollwright as rw


def test_pieces_join_up_into_one_collection_with_the_policys_memory():
    options = {"net_arch": [], "lstm_hidden_size": 4}
    model = rw.PPO("MlpGruPolicy", "Pendulum-v1", policy_kwargs=options, seed=0)
    how = {"deterministic": True, "seed": 3, "env_kwargs": {"max_episode_steps": 5}}
    whole = rw.collect(model, "Pendulum-v1", steps=12, **how)
    with rw.Collector(model, "Pendulum-v1", **how) as collector:
        pieces = [collector.collect(3), collector.collect(episodes=1), collector.collect(7)]
        assert [len(piece) for piece in pieces] == [3, 2, 7]
        assert pieces[1].episodes.returns == pytest.approx(whole.episodes.returns[:1])
        for name in ("observations", "actions", "episode_starts"):
            joined = np.concatenate([getattr(piece, name) for piece in pieces])
            np.testing.assert_array_equal(joined, getattr(whole, name))
        model.set_parameters({name: 0 * each for name, each in model.get_parameters().items()})
        assert not collector.collect(1).actions.any()
    with pytest.raises(rw.RollwrightError, match="closed"):
        collector.collect(1)


def test_each_of_several_environments_goes_on_and_draws_anew():
    with rw.Collector("random", "Pendulum-v1", n_envs=2, seed=0) as collector:
        first, second = collector.collect(4), collector.collect(4)
        with pytest.raises(rw.RollwrightError, match="ask for steps="):
            collector.collect(episodes=3)
    np.testing.assert_array_equal(second.observations[::2], first.next_observations[1::2])
    assert (first.actions != second.actions).all()
    assert second.episode_starts.tolist() == [False, False, True, False]


def test_no_step_is_lost_where_a_vector_spends_one_on_each_reset():
    with rw.Collector("random", gym.make_vec("CartPole-v1", 3, "sync"), seed=0) as collector:
        pieces = [collector.collect(4) for _ in range(40)]
    for env in range(3):
        seen, after, ends = (
            np.concatenate([getattr(each, name)[each.env_indices == env] for each in pieces])
            for name in ("observations", "next_observations", "terminations")
        )
        assert ends.any()
        np.testing.assert_array_equal(seen[1:][~ends[:-1]], after[:-1][~ends[:-1]])


def test_fps_paces_the_window():
    class Timed(gym.Wrapper):
        def render(self):
            shown.append(time.monotonic())

    shown = []
    rw.collect("random", Timed(gym.make("Pendulum-v1")), steps=4, render=True, fps=50)
    assert len(shown) == 4
    assert np.diff(shown).min() > 0.015
    with pytest.raises(rw.RollwrightError, match="needs render=True"):
        rw.collect("random", "Pendulum-v1", steps=1, fps=50)
