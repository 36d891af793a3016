"""What changing code costs in one process: fresh functions for many agents, and a curriculum."""

import argparse
import gc
import os
import time

import psutil
from speed import print_header, print_row

os.environ["ROLLWRIGHT_CACHE"] = "off"

import jax

import rollwright as rw

compilations = []


def note(event, seconds, **details):
    if event.endswith("backend_compile_duration"):
        compilations.append(details)


def agent(**settings):
    sizes = {"n_envs": 4, "n_steps": 16, "batch_size": 32, "n_epochs": 2}
    return rw.PPO("MlpPolicy", "CartPole-v1", seed=0, **sizes, **settings)


def other_numbers():
    return lambda index: agent(reward_fn=lambda t: t.reward * index / 7).learn(64)


def other_code():
    return lambda index: agent(reward_fn=lambda t: t.reward ** (index + 2)).learn(64)


def curriculum():
    model = agent()

    def change(index):
        model.get_env().set_attr("gravity", 5 + index / 100)
        model.learn(64, reset_num_timesteps=False)

    return change


def measure(name, step, count):
    step(0)
    for quarter in range(4):
        began, before = time.process_time(), len(compilations)
        for index in range(quarter * count // 4, (quarter + 1) * count // 4):
            step(index + 1)
        seconds, process = time.process_time() - began, psutil.Process()
        gc.collect()
        print_row(
            "" if quarter else name,
            f"{index + 1:,}",
            f"{process.memory_info().rss / 1e6:,.0f}",
            f"{len(process.memory_maps(grouped=False)):,}",
            f"{len(compilations) - before}",
            f"{seconds / (count / 4):.2f}",
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--share", type=float, default=1.0, help="of each count")
    share = parser.parse_args().share
    jax.monitoring.register_event_duration_secs_listener(note)
    print_header("Change", "After", "MB", "Memory maps", "Compilations", "CPU seconds each")
    measure("a new `gravity`", curriculum(), round(1000 * share))
    measure("a new agent and `lambda`, with another number", other_numbers(), round(500 * share))
    measure("the same, with other operations", other_code(), round(160 * share))


if __name__ == "__main__":
    main()
