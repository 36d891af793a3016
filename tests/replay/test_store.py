"""Each layout against a plain list."""

import io
import sys

import jax
import numpy as np
import psutil
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import rollwright as rw
from rollwright.maths.randomness import step_count_at
from rollwright.replay.allocation import reserved

CAPACITY, GAMMA = 10, 0.5
ACTIONS = spaces.Discrete(3, start=-1)
FIRST, LAST = (spaces.Box(0, 255, shape, np.uint8) for shape in [(3, 5, 5), (7, 5, 6)])
LAYOUTS = {
    "plain": (FIRST, 0, {"optimize_memory_usage": False}),
    "once": (FIRST, 0, {}),
    "frames first": (FIRST, 0, {"frame_stack": 3}),
    "frames last": (LAST, 2, {"frame_stack": 3}),
    "reservoir": (FIRST, 0, {"replay": "reservoir"}),
}
# For each step: how many environments there are, and what happens in each.
EVENTS = st.sampled_from([*["on"] * 5, "terminated", "truncated", "jump", "glitch"])
HISTORIES = st.lists(
    st.tuples(st.sampled_from([1, 3]), st.lists(st.tuples(EVENTS, EVENTS, EVENTS), max_size=14)),
    min_size=1,
    max_size=3,
)


def play(buffer, space, axis, history):
    """Add a history's rows to the buffer, and to a list. A row's reward is its place in that.

    Episodes start padded with copies or zeros. An environment may `jump` between two steps, or
    `glitch` into an observation that is no shift of the last.
    """
    random, rows, lanes = np.random.default_rng(0), [], []
    shape = np.split(np.zeros(space.shape), 3, axis)[0].shape

    def frame():
        return random.integers(0, 256, shape, np.uint8)

    for count, steps in history:
        for events in steps:
            if count != len(lanes):
                for lane in filter(None, lanes):
                    lane["last"]["truncated"] = True
                lanes = [None] * count
            for env, event in enumerate(events[:count]):
                start = frame()
                lane = lanes[env] or {"stack": [start * (len(rows) % 2)] * 2 + [start]}
                now = [frame() for _ in range(3)] if event == "jump" else lane["stack"]
                after = [frame() if event == "glitch" else now[1], now[2], frame()]
                row = {
                    "observation": np.concatenate(now, axis),
                    "action": len(rows) % 3 - 1,
                    "reward": len(rows),
                    "next_observation": np.concatenate(after, axis),
                    "terminated": event == "terminated",
                    "truncated": event == "truncated",
                }
                lane.get("last", {})["next"] = row
                rows.append(row)
                lanes[env] = None if event.endswith("ted") else {"stack": after, "last": row}
            fields = [np.array([row[name] for row in rows[-count:]]) for name in FIELDS]
            buffer.add(*fields, extras={"twice": 2 * fields[2]})
    return rows


FIELDS = rw.Transition._fields[:-1]


def assert_holds(buffer, rows):
    held = buffer.transitions()
    assert len(buffer) == len(rows)
    for name in FIELDS:
        np.testing.assert_array_equal(getattr(held, name), [row[name] for row in rows], name)
    np.testing.assert_array_equal(held.extras["twice"], 2 * held.reward)


def three_steps(row):
    path = [row]
    while len(path) < 3 and "next" in path[-1]:
        path.append(path[-1]["next"])
    reward = sum(GAMMA**age * each["reward"] for age, each in enumerate(path))
    return reward, 0 if path[-1]["terminated"] else GAMMA ** len(path), path[-1]


@pytest.mark.parametrize(("space", "axis", "options"), LAYOUTS.values(), ids=LAYOUTS)
@settings(max_examples=12)
@given(history=HISTORIES)
def test_a_layout_gives_what_a_list_would(space, axis, options, history):
    buffer = rw.replay.Buffer(space, ACTIONS, CAPACITY, n_steps=3, gamma=GAMMA, seed=0, **options)
    rows = play(buffer, space, axis, [(3, [("on",) * 3]), *history])
    assert (len(buffer), buffer.offered) == (min(len(rows), CAPACITY), len(rows))
    if "replay" in options:
        assert_holds(buffer, [rows[int(place)] for place in buffer.transitions().reward])
    else:
        assert_holds(buffer, rows[-CAPACITY:])
    assert_sums(buffer, rows)


def assert_sums(buffer, rows):
    batch = buffer.sample(128)
    assert len(set(batch.slot)) == len(buffer)
    for index, place in enumerate(batch.extras["twice"] // 2):
        reward, discount, last = three_steps(rows[place])
        assert (batch.reward[index], batch.discount[index]) == (reward, discount)
        assert (batch.next_observation[index] == last["next_observation"]).all()
        assert (batch.observation[index] == rows[place]["observation"]).all()


@pytest.mark.parametrize(("space", "axis", "options"), LAYOUTS.values(), ids=LAYOUTS)
def test_a_saved_buffer_goes_on_as_if_it_had_not_been(space, axis, options):
    buffer = rw.replay.Buffer(space, ACTIONS, CAPACITY, n_steps=3, gamma=GAMMA, seed=0, **options)
    play(buffer, space, axis, [(3, [("on", "glitch", "terminated")] * 5)])
    buffer.sample(128)
    buffer.save(file := io.BytesIO())
    loaded = rw.replay.Buffer.load(file)
    np.testing.assert_equal(loaded.sample(128), buffer.sample(128))
    for each in (buffer, loaded):
        play(each, space, axis, [(1, [("on",) * 3] * 7)])
    np.testing.assert_equal(loaded.transitions(), buffer.transitions())
    assert loaded.offered == 22


@pytest.mark.parametrize("edge", [2**31, 2**32])
@pytest.mark.parametrize("layout", ["frames first", "reservoir"])
def test_a_layout_stays_right_as_its_counts_pass_32_bits(layout, edge):
    space, axis, options = LAYOUTS[layout]
    buffer = rw.replay.Buffer(space, ACTIONS, CAPACITY, n_steps=3, gamma=GAMMA, seed=0, **options)
    play(buffer, space, axis, [(3, [("terminated",) * 3] * 6)])
    contents = buffer._contents

    def moved(count, by):
        return jax.device_put((np.int64(count) + by).astype(np.int32), buffer._device)

    frames = [*contents.frames]
    if each := frames[0]:
        by = edge - int(each.spent) - 20
        homes = jax.device_put(np.roll(each.homes, by), buffer._device)
        frames[0] = each._replace(spent=moved(each.spent, by), marks=moved(each.marks, by))
        frames[0] = frames[0]._replace(homes=homes)
    buffer._contents = contents._replace(
        frames=tuple(frames),
        size=moved(0, 0),
        position=moved(0, 0),
        episodes=moved(0, edge - 4),
        offered=jax.device_put(step_count_at(edge - 5), buffer._device),
    )
    steps = [("on", "glitch", "truncated"), ("on", "on", "on"), ("terminated", "jump", "on")]
    rows = play(buffer, space, axis, [(3, steps * 3)])
    assert buffer.offered == edge + 22
    places = buffer.transitions().reward.astype(int)
    assert sorted(places) == [*(range(10) if layout == "reservoir" else range(17, 27))]
    assert_holds(buffer, [rows[place] for place in places])
    assert_sums(buffer, rows)
    buffer.save(file := io.BytesIO())
    assert rw.replay.Buffer.load(file).offered == edge + 22


def test_an_endless_episode_goes_on_under_a_new_number():
    buffer = rw.replay.Buffer(FIRST, ACTIONS, CAPACITY, n_steps=3, gamma=GAMMA, seed=0)
    seen = np.zeros(FIRST.shape, np.uint8)
    for count in range(7):
        buffer.add(seen, 0, 1, seen, False, extras={"twice": count})
        if not count:
            held = buffer._contents
            step = jax.device_put(np.int32([2**30 - 3]), buffer._device)
            buffer._contents = held._replace(lanes=held.lanes._replace(step=step))
    batch = buffer.sample(128)
    discounts = dict(zip(batch.extras["twice"], batch.discount, strict=True))
    assert [discounts[count] for count in range(1, 7)] == [0.125, 0.25, 0.5] * 2


@pytest.mark.parametrize(("event", "grows"), [("terminated", False), ("jump", True)])
def test_a_pool_grows_only_for_observations_that_are_not_stacks(event, grows):
    buffer = rw.replay.Buffer(FIRST, ACTIONS, 500, frame_stack=3)
    rows = play(buffer, FIRST, 0, [(1, [(event,)] * 600)])
    assert_holds(buffer, rows[-500:])
    planned, held = buffer._allocator.shapes((), 1).frames[0], buffer._contents.frames[0]
    assert (len(held.pool) > len(planned.pool)) == grows


def test_more_environments_than_slots_leave_the_newest():
    buffer = rw.replay.Buffer(spaces.Discrete(99), ACTIONS, 2)
    buffer.add([1, 2, 3], [0] * 3, [1, 2, 3], [4, 5, 6], [False] * 3)
    assert buffer.transitions().observation.tolist() == [2, 3]


def test_copying_takes_filled_rows_only_and_keeps_episodes_whole():
    source = rw.replay.Buffer(FIRST, ACTIONS, CAPACITY, n_steps=3, gamma=GAMMA, frame_stack=3)
    rows = play(source, FIRST, 0, [(3, [("on",) * 3, ("on", "terminated", "on")])])
    copy = source.fresh(500)
    copy.extend(source)
    assert copy.transitions().reward.tolist() == [0, 3, 1, 4, 2, 5]
    batch = copy.sample(128)
    assert batch.reward.tolist() == [three_steps(rows[i // 2])[0] for i in batch.extras["twice"]]


@pytest.mark.optimised
def test_atari_frames_take_under_7_500_bytes_a_transition():
    space = spaces.Box(0, 255, (4, 84, 84), np.uint8)
    buffer = rw.replay.Buffer(space, ACTIONS, 4000, frame_stack=4)
    frames = np.random.default_rng(0).integers(0, 256, (60, 84, 84), np.uint8)
    stacks = frames[np.maximum(np.arange(60)[:, None] + np.arange(-3, 1), 0)]  # a very short game
    episode = {
        "observations": stacks[:-1],
        "actions": np.zeros(59),
        "rewards": np.zeros(59),
        "next_observations": stacks[1:],
        "terminations": np.arange(59) % 10 == 8,
        "truncations": np.zeros(59),
    }
    buffer.extend(episode)
    assert buffer.nbytes < 60 * 7056 + 4000 * 100  # the frames so far, and the rows
    for _ in range(69):
        buffer.extend(episode)
    assert len(buffer) == 4000
    assert buffer.nbytes / 4000 < 7500
    buffer.save("frames")
    np.testing.assert_equal(rw.replay.Buffer.load("frames").sample(64), buffer.sample(64))


def test_a_pool_takes_no_memory_until_it_is_used():
    shape, process = jax.ShapeDtypeStruct((2**15, 2**13), np.uint8), psutil.Process()
    before = process.memory_info().rss
    pool = reserved(shape, 100, jax.devices("cpu")[0]).block_until_ready()
    assert process.memory_info().rss - before < pool.nbytes / 4
    assert not np.asarray(pool)[:100].any()


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce this limit")
@pytest.mark.parametrize("cameras", [1, 2])
def test_pixels_that_fit_under_a_limit_on_addresses_are_stored(cameras):
    screen, process = spaces.Box(0, 255, (100, 100, 1), np.uint8), psutil.Process()
    space, capacity = spaces.Tuple([screen] * cameras), 400_000 // cameras  # 4 GB of frames
    if psutil.virtual_memory().available < 5e9:
        pytest.skip("a replay of this size would be refused")
    before = process.rlimit(psutil.RLIMIT_AS)
    process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + 6 * 10**9, before[1]))
    try:
        buffer, seen = rw.replay.Buffer(space, ACTIONS, capacity), space.sample()
        buffer.add(seen, 0, 1.0, seen, False)
        np.testing.assert_equal(buffer.sample(1).observation[-1][0], seen[-1])
        with pytest.raises(rw.RollwrightError, match=r"needs 4.\d GB, but [01].\d GB"):
            buffer.fresh()
    finally:
        process.rlimit(psutil.RLIMIT_AS, before)


@pytest.mark.parametrize(("capacity", "size"), [(10**8, "70[0-9]|7[1-4][0-9]"), (10**12, "7,")])
def test_a_capacity_that_cannot_fit_is_refused_with_its_size(capacity, size):
    space = spaces.Box(0, 255, (4, 84, 84), np.uint8)
    with pytest.raises(rw.RollwrightError, match=rf"needs ({size}).* GB.*Lower buffer_size"):
        rw.replay.Buffer(space, ACTIONS, capacity, frame_stack=4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"reward": np.nan}, "reward, row 0: the reward is NaN"),
        ({"action": 2}, "action is 2.0, outside Discrete"),
        ({"next_observation": np.zeros(3)}, r"next_observation: .* shape \(3,\)"),
        ({"terminated": 2}, "not true or false"),
        ({"extras": {"cost": 1.0}}, r"have the extras \(none\), but these have cost"),
    ],
)
def test_a_bad_row_is_refused_and_nothing_is_lost(change, message):
    buffer = rw.replay.Buffer(spaces.Box(-1, 1, (2,)), ACTIONS, CAPACITY)
    row = dict(zip(FIELDS, (np.zeros(2), 0, 1.0, np.ones(2), False, False), strict=True))
    with pytest.raises(rw.RollwrightError, match="empty"):
        buffer.sample(1)
    buffer.add(**row)
    with pytest.raises(rw.RollwrightError, match=message):
        buffer.add(**row | change)
    assert buffer.transitions().reward.tolist() == [1]
