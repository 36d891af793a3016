import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from scipy import stats

import rollwright as rw
from rollwright.envs.opening import open_envs
from rollwright.replay import parts
from rollwright.replay.hindsight import goals_of

NUMBERS = spaces.Box(0, 1e6, ())


def counting(count, capacity, start=0, **options):
    """A buffer that was offered the numbers up to `count`, as one episode."""
    buffer = rw.replay.Buffer(NUMBERS, spaces.Discrete(2), capacity, **{"seed": 0, **options})
    return count_on(buffer, start, count)


def count_on(buffer, start, stop):
    numbers, zeros = np.arange(start, stop), np.zeros(stop - start)
    fields = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")
    buffer.extend(
        dict(zip(fields, (numbers, zeros, zeros, numbers + 1, zeros, zeros), strict=True))
    )
    return buffer


def test_priorities_set_frequencies_and_weights():
    buffer = counting(50, 64, replay=rw.replay.Prioritized(alpha=0.5, epsilon=1e-9))
    errors = np.arange(1.0, 51) * (-1) ** np.arange(50)
    buffer.update_priorities(np.arange(50), errors)
    chances = np.abs(errors) ** 0.5 / (np.abs(errors) ** 0.5).sum()
    for progress, beta in [(0, 0.4), (1, 1)]:
        batch = buffer.sample(4096, progress=progress)
        assert np.abs(np.bincount(batch.slot) - 4096 * chances).max() < 2  # it is stratified
        np.testing.assert_allclose(batch.weight, (chances[0] / chances[batch.slot]) ** beta, 1e-5)

    buffer.add(50, 0, 0, 51, False)  # gets the highest priority so far
    counts = np.bincount(buffer.sample(4096).slot)
    assert abs(counts[50] - counts[49]) <= 2


def test_the_sum_tree_never_finds_an_empty_leaf():
    index = jnp.array([0, 31, 32, 1023, 1024, 39_999, -1])
    priority = jnp.array([1e-6, 3, 1e6, 0.1, 7, 1e-3, 5])
    tree = jax.jit(parts.assigned)(parts.empty(40_000), index, priority)
    total = parts.total(tree)
    assert total == pytest.approx(priority[:-1].sum())
    found, _ = jax.jit(parts.find)(tree, jnp.array([0, 1, 4, total - 1, total, 2 * total]))
    assert found[:4].tolist() == [0, 31, 32, 1024]
    assert set(found.tolist()) <= set(index[:-1].tolist())


def test_priorities_are_fair_among_more_leaves_than_float32_tells_apart():
    """2³⁰ equal leaves, whose levels need not exist in full: every row is the same."""
    tree = [jnp.full((1, 32), 32.0**level) for level in range(6)]
    slots, _ = jax.jit(parts.stratified, static_argnums=1)(tuple(tree), 4096, jax.random.key(0))
    slots = np.asarray(slots)
    assert (slots // 2**18 - np.arange(4096)).max() <= 1
    assert stats.chisquare(np.bincount(slots % 32, minlength=32)).pvalue > 0.01


def test_slots_are_even_among_a_billion():
    words = np.random.default_rng(0).integers(2**32, size=(2, 200_000), dtype=np.uint32)
    slots = np.asarray(jax.jit(parts.below)(10**9, words))
    assert 0 <= slots.min() < slots.max() < 10**9
    assert (slots < 2**32 % 10**9).mean() == pytest.approx(0.295, abs=0.01)  # one word gives 0.343


@pytest.mark.parametrize("number", [2**31 + 5, 2**32 + 5, 2**44])
def test_a_reservoirs_odds_are_right_after_any_number(number, monkeypatch):
    """The words that keep a row, read as one 64-bit number, end at capacity / number."""
    edge = 100 * 2**64 // number
    pairs = [divmod(int(edge * share), 2**32) for share in (0.9999, 1.0001)]
    words = np.array([np.transpose(pairs), np.full((2, 2), 107)], np.uint32)
    monkeypatch.setattr(parts, "words", lambda *_: words)
    offer = rw.replay.Offer(None, np.full(2, number, np.float32), None, 100)
    assert jax.jit(lambda: rw.replay.Reservoir().slots(offer, None))().tolist() == [7, -1]


def test_a_reservoir_is_uniform_over_all_that_it_was_offered():
    kept = [counting(600, 100, replay="reservoir", seed=seed).transitions() for seed in range(40)]
    assert all(len(set(each.observation)) == 100 for each in kept)
    counts = np.bincount(np.concatenate([each.observation for each in kept]).astype(int) // 50)
    assert stats.chisquare(counts).pvalue > 0.01


@pytest.mark.parametrize("first", [50, 150])  # with room to spare, and overflowing
def test_a_reservoir_stays_uniform_across_saving_loading_and_merging(first):
    kept, shares = [], []
    for seed in range(60):
        counting(first // 2, 100, replay="reservoir", seed=seed).save("half")
        ours = count_on(rw.replay.Buffer.load("half"), first // 2, first)
        ours.merge(counting(500, 100, first, replay="reservoir", seed=seed))
        assert (len(ours), ours.offered) == (100, 500)
        shares.append((ours.transitions().observation < first).sum())
        kept.append(count_on(ours, 500, 600).transitions().observation)
    assert all(len(set(each)) == 100 for each in kept)
    assert stats.chisquare(np.bincount(np.concatenate(kept).astype(int) // 25)).pvalue > 0.01
    assert np.std(shares) == pytest.approx(stats.hypergeom(500, first, 100).std(), 0.3)


def test_merged_rows_keep_their_successors_and_get_priorities():
    options = {"replay": ["reservoir", "prioritized"], "n_steps": 3}
    ours, theirs = counting(30, 16, **options), counting(160, 16, 100, **options)
    ours.merge(theirs)
    batch = ours.sample(256)
    ends = np.where(batch.observation < 100, 30, 160)
    assert (batch.next_observation == np.minimum(batch.observation + 3, ends)).all()
    assert len(set(batch.slot)) == 16
    with pytest.raises(rw.RollwrightError, match="same spaces, capacity"):
        counting(5, 8, **options).merge(theirs)


def test_other_merges_offer_the_filled_rows_only():
    ours = counting(3, 100)
    ours.merge(counting(12, 100, 10))
    assert ours.transitions().observation.tolist() == [0, 1, 2, 10, 11]


def test_a_keeper_of_ones_own():
    class KeepEven(rw.replay.Keeper):
        def slots(self, offer, key):
            return jnp.where(offer.transition.observation % 2 == 0, offer.oldest, -1)

    assert sorted(counting(9, 3, replay=KeepEven()).transitions().observation) == [4, 6, 8]


def goal_buffer(strategy):
    """Two environments count up from 100 and from 200, in episodes of 5 steps, towards 0."""
    space = spaces.Dict(achieved_goal=NUMBERS, desired_goal=NUMBERS)
    hindsight = rw.replay.Hindsight(
        goal_selection_strategy=strategy, compute_reward=lambda got, wanted, info: got - wanted
    )
    buffer = rw.replay.Buffer(space, spaces.Discrete(2), 16, replay=hindsight, seed=0)
    for step in range(10):
        now, after = (
            {"achieved_goal": np.array([100, 200]) + step + shift, "desired_goal": [0, 0]}
            for shift in (0, 1)
        )
        buffer.add(now, [0, 0], [-1e3, -1e3], after, [False] * 2, [step % 5 == 4] * 2)
    return buffer


@pytest.mark.parametrize(
    ("strategy", "goals"),
    [
        ("future", {103: {104, 105}, 206: {207, 208, 209, 210}}),
        ("final", {103: {105}, 206: {210}}),
        ("episode", {103: {103, 104, 105}, 206: {206, 207, 208, 209, 210}}),  # two are overwritten
    ],
)
def test_hindsight_takes_goals_from_the_same_episode(strategy, goals):
    buffer = goal_buffer(strategy)
    batch = buffer.sample(4000)
    start, goal = batch.observation["achieved_goal"], batch.observation["desired_goal"]
    assert (goal == batch.next_observation["desired_goal"]).all()
    assert (goal > 0).mean() == pytest.approx(0.8, abs=0.03)
    assert (batch.reward == np.where(goal > 0, start + 1 - goal, -1e3)).all()
    assert {each: set(goal[start == each]) - {0} for each in goals} == goals
    assert not buffer.transitions().observation["desired_goal"].any()


@pytest.mark.parametrize("is_read", [False, True])
def test_tasks_share_their_goals_program_unless_it_reads_what_differs(is_read):
    class Priced(rw.envs.BitFlipping):
        def compute_reward(self, achieved_goal, desired_goal, info):
            missed = (achieved_goal != desired_goal).sum()
            return jnp.where(missed == self.free, 0, -1) if is_read else -missed

    tasks = [Priced(3), Priced(3)]
    tasks[0].free, tasks[1].free = jax.device_put([np.int32(0), np.int32(1)])
    first, second = (goals_of(open_envs(task)) for task in tasks)
    assert (first == second) != is_read


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"replay": "reservoir", "optimize_memory_usage": True}, "Reservoir would overwrite"),
        ({"replay": ["reservoir", "hindsight"]}, "whole episodes"),
        ({"replay": ["uniform", "prioritized"]}, "one sampler"),
        ({"replay": "hindsight"}, "Dict observations with 'achieved_goal'"),
        ({"replay": "prioritised"}, "Did you mean 'prioritized'"),
        ({"replay": rw.replay.Reservoir}, r"write Reservoir\(\)"),
        ({"replay": 3}, "a part from rw.replay"),
    ],
)
def test_parts_that_make_no_sense_are_refused(options, message):
    with pytest.raises(rw.RollwrightError, match=message):
        rw.replay.Buffer(NUMBERS, spaces.Discrete(2), 10, **options)
