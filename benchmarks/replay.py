"""The replay's cost: time against capacity, and memory for Atari. Run it on an idle machine."""

import multiprocessing
import resource
import sys
import tempfile
import time
from statistics import median

import rollwright as rw

ATARI_ROWS, TINY_ROWS = 200_000, 1000


def step_cost(**settings):
    """DQN's time with a million rows over that with 10,000. Both are full."""

    def filled(size):
        options = {"buffer_size": size, "learning_starts": size, "seed": 0, **settings}
        return rw.DQN("MlpPolicy", "CartPole-v1", **options).learn(size + 100)

    def seconds(model):
        began = time.perf_counter()
        model.learn(20_000, reset_num_timesteps=False)
        return time.perf_counter() - began

    large, small = filled(1_000_000), filled(10_000)
    each = [seconds(large) / seconds(small) for _ in range(3)]
    return f"{median(each):.2f}× ({', '.join(f'{ratio:.2f}' for ratio in each)})"


def peaks(size):
    """This process's peak memory after each stage of work with a full replay of Pong."""

    def peak():
        scale = 1 if sys.platform == "darwin" else 1024
        return scale * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    game = rw.collect("random", "PongNoFrameskip-v4", episodes=1, seed=0)
    model = rw.DQN("CnnPolicy", "PongNoFrameskip-v4", buffer_size=size, learning_starts=0)
    while len(model.replay_buffer) < size:
        model.replay_buffer.extend(game)
    found = {"full": peak()}
    model.learn(100)
    found["after 25 updates"] = peak()
    with tempfile.TemporaryDirectory() as folder:
        model.save(f"{folder}/model.zip", replay=True)
    return found | {"after saving": peak()}


def atari_memory():
    """How far that is above the peak of another process, which has a tiny replay."""
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        tiny, large = pool.map(peaks, (TINY_ROWS, ATARI_ROWS), chunksize=1)
    print(f"\n| Pong, {ATARI_ROWS:,} transitions | Peak | Bytes a transition |\n|---|---|---|")
    for stage, peak in large.items():
        each = (peak - tiny[stage]) / (ATARI_ROWS - TINY_ROWS)
        print(f"| {stage} | {peak / 1e6:,.0f} MB | {each:,.0f} |", flush=True)


if __name__ == "__main__":
    atari_memory()
    print("\n| DQN on CartPole | Step cost, 1M rows against 10k |\n|---|---|")
    print(f"| uniform | {step_cost()} |", flush=True)
    print(f"| prioritised, 3 steps | {step_cost(prioritized=True, n_steps=3)} |")
