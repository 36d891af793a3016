"""rollwright beside SB3, SBX and rejax at equal hyperparameters. Run it on an idle machine.

Results go to a JSON file as they come, and the tables are printed from that file.
"""

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

TRIAL = Path(__file__).with_name("trial.py").resolve()
LIMITS = TRIAL.with_name("limits.py")
ZOO_FLAGS = "--n-epochs 20 --learning-rate lin_1e-3 --gamma 0.98 --gae-lambda 0.8 --no-normalize"
JOB_STEPS = 100_000
LIBRARIES = {
    "cartpole": ("sb3", "rejax"),
    "dqn": ("sb3",),
    "small-ppo": ("sb3",),
    "small-sac": ("sb3",),
    "callback": ("sb3",),
    "halfcheetah": ("sb3", "sbx"),
    "sac": ("sb3", "sbx"),
    "td3": ("sb3", "sbx"),
    **dict.fromkeys(("tqc", "crossq", "small-tqc", "small-crossq"), ("sb3", "sbx")),
    **dict.fromkeys(("qrdqn", "trpo", "ars"), ("sb3",)),
    "ppo-pong": ("sb3",),
    "dqn-pong": ("sb3",),
    "lstm": ("sb3",),
    "selfplay": ("sb3",),
}
# SB3 always steps Gymnasium's environments, so one trial of it serves both of our cases.
ALSO_ON_THE_HOST = {"cartpole": "cartpole-host", "dqn": "dqn-host"}
PEER_STEPS = {"small-ppo": 300_000, "small-sac": 10_000}


class Results:
    """The trials of each contestant in each part. A part that is run again replaces the old one."""

    def __init__(self, path):
        self.path = path
        self.parts = json.loads(path.read_text()) if path.exists() else {}

    def measure(self, part, contestants, rounds):
        """The contestants take turns. Each is a function of a cache's folder, new for the part."""
        trials = self.parts[part] = {name: [] for name in contestants}
        with tempfile.TemporaryDirectory() as cache:
            for _ in range(rounds):
                for name, trial in contestants.items():
                    trials[name].append(trial(cache))
                    print(part, name, trials[name][-1], file=sys.stderr, flush=True)
                    self.save()

    def measure_limits(self, cases):
        """The peak is the best so far, since the machine's speed drifts."""
        old, new = self.parts.get("limits", {}), run(LIMITS, *cases)
        self.parts["limits"] = old | new | {"peak": max(old.get("peak", 0), new["peak"])}
        self.save()

    def save(self):
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_text(json.dumps(self.parts, indent=1))

    def rounds(self, part, key):
        """Each contestant's figure, in the rounds that all of them finished."""
        trials = self.parts.get(part, {})
        count = min(map(len, trials.values()), default=0)
        return {name: [t[key] for t in each[:count]] for name, each in trials.items() if count}


def execute(command, cache="off"):
    """Run in a scratch folder: its seconds, its peak MB, and the JSON that it printed, if any."""
    began = time.time()
    environment = {**os.environ, "ROLLWRIGHT_CACHE": cache, "TRIAL_BEGAN": str(began)}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(
            command, cwd=folder, env=environment, stdout=output, stderr=output
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.time() - began, status
        output.seek(0)
        lines = output.read().splitlines()
    if status:
        sys.exit("\n".join(lines))
    megabytes = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
    report = next((json.loads(line) for line in lines if line.startswith('{"')), {})
    return {"seconds": seconds, "megabytes": megabytes} | report


def run(*arguments, cache="off"):
    return execute([sys.executable, *arguments], cache)


def print_row(*cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def print_header(*cells):
    print()
    print_row(*cells)
    print("|---" * len(cells) + "|")


def ratios(firsts, seconds, digits=1):
    each = [first / second for first, second in zip(firsts, seconds, strict=True)]
    return f"{median(each):.{digits}f}× ({', '.join(f'{ratio:.{digits}f}' for ratio in each)})"


def trial(library, case):
    """Only the first round compiles, so it gives the time to the first update, and the memory."""
    return lambda cache: run(TRIAL, library, case, cache=f"{cache}/{case}")


def cases_of(part):
    return [part, ALSO_ON_THE_HOST[part]] if part in ALSO_ON_THE_HOST else [part]


def beside_libraries(part, skipped):
    ours = {case: trial("rollwright", case) for case in cases_of(part)}
    return ours | {name: trial(name, part) for name in LIBRARIES[part] if name not in skipped}


def beside_the_peer(case, peer):
    """Equal work after compiling. The peer has one core; we have that one, and then all."""
    one_core = ["taskset", "--cpu-list", str(max(os.sched_getaffinity(0)))]
    ours = [sys.executable, TRIAL, "rollwright", case, str(PEER_STEPS[case])]
    return {
        "one core": lambda cache: execute([*one_core, *ours], cache),
        "peer": lambda _: execute([*one_core, *shlex.split(peer), case]),
        "every core": lambda cache: execute(ours, cache),
    }


def whole_job():
    job = ("-m", "rollwright", "train", "ppo", "CartPole-v1")

    def cold(cache, *flags):
        shutil.rmtree(cache)
        Path(cache).mkdir()
        return run(*job, *flags, cache=cache)

    return {
        "SB3, Zoo's settings": lambda _: run(TRIAL, "sb3-job"),
        "cold": cold,
        "warm": lambda cache: run(*job, cache=cache),
        "cold, Zoo's settings": lambda cache: cold(cache, *ZOO_FLAGS.split()),
        "--help": lambda _: run("-m", "rollwright", "--help"),
    }


def finished_cases(results):
    """Each of our cases, with its part and every contestant's speeds in that part."""
    for part in LIBRARIES:
        if speeds := results.rounds(part, "speed"):
            yield from ((case, part, speeds) for case in cases_of(part))


def print_speeds(results):
    print_header("Job", "Steps a second", "SB3's", "Faster than SB3 by", "Than others by")
    for case, part, speeds in finished_cases(results):
        others = [name for name in LIBRARIES[part] if name != "sb3" and name in speeds]
        print_row(
            case,
            f"{median(speeds[case]):,.0f}",
            f"{median(speeds['sb3']):,.0f}",
            ratios(speeds[case], speeds["sb3"]),
            "; ".join(f"{name}: {ratios(speeds[case], speeds[name])}" for name in others),
        )


def print_limits(results):
    limits = results.parts["limits"]

    def print_limit(name, limit, speed, *cells):
        times = limit["work"] / limits["peak"], limit["step"]
        shown = [f"{each * 1e6:,.2f}" for each in times]
        print_row(name, *shown, f"{1 / sum(times):,.0f}", f"{speed * sum(times):.1%}", *cells)

    print_header(
        f"At {limits['peak'] / 1e9:.0f} GFLOP/s",
        *("Products, µs", "Environment, µs", "Limit", "Share reached"),
        *("To first update (SB3's)", "Peak memory (SB3's)"),
    )
    for case, part, speeds in finished_cases(results):
        ours, sb3 = results.parts[part][case][0], results.parts[part]["sb3"][0]
        print_limit(
            case,
            limits[case],
            median(speeds[case]),
            f"{ours['first_update']:.1f} s ({sb3['first_update']:.1f})",
            f"{ours['megabytes']:,.0f} MB ({sb3['megabytes']:,.0f})",
        )
    if seconds := results.rounds("job", "seconds"):
        for name in ("cold", "warm"):
            print_limit(f"job, {name}", limits["job"], JOB_STEPS / median(seconds[name]), "", "")


def print_peer(results):
    rows = {case: results.rounds(f"{case}, beside the peer", "speed") for case in PEER_STEPS}
    if any(rows.values()):
        print_header("Job", "Steps", "Seconds", "The peer's, on one core", "Faster by")
    for case, speeds in rows.items():
        for name in ("one core", "every core") if speeds else ():
            pair, steps = (speeds[name], speeds["peer"]), PEER_STEPS[case]
            seconds = [f"{steps / median(each):.2f}" for each in pair]
            print_row(f"{case}, {name}", f"{steps:,}", *seconds, ratios(*pair, digits=2))


def print_job(results):
    seconds, megabytes = results.rounds("job", "seconds"), results.rounds("job", "megabytes")
    if seconds:
        print_header("Whole process", "Seconds", "Faster than SB3 by", "Peak memory")
    for name, each in seconds.items():
        is_ours = name.startswith(("cold", "warm"))
        print_row(
            name,
            f"{median(each):.2f}",
            ratios(seconds["SB3, Zoo's settings"], each) if is_ours else "",
            f"{median(megabytes[name]):,.0f} MB",
        )


def objectives(rounds):
    import rollwright as rw

    def seconds(model):
        began = time.perf_counter()
        model.learn(8 * 2048)
        return time.perf_counter() - began

    def compiled(env, name):
        return rw.PPO("MlpPolicy", env, n_envs=8, objective=name, seed=0).learn(1)

    tasks = ("CartPole-v1", "Pendulum-v1")
    clipped = {env: compiled(env, "ratio") for env in tasks}
    print_header("Speed against `ratio`", *tasks)
    for name in rw.objectives.NAMED:
        shares = []
        for env in tasks:
            model = compiled(env, name)
            shares.append(median(seconds(clipped[env]) / seconds(model) for _ in range(rounds)))
        print_row(name, *(f"{share:.0%}" for share in shares))


def parse_arguments():
    parts, others = (*LIBRARIES, "job", "objectives"), ("sbx", "rejax")
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", nargs="*", choices=parts, default=parts, help="with none, just print the tables")
    add("--skip", nargs="+", choices=(*parts, *others), default=(), help="parts or libraries")
    add("--rounds", type=int, default=3, help="interleaved repeats of everything")
    add("--results", type=Path, default=Path("runs/speed.json"))
    add(
        "--peer",
        metavar="COMMAND",
        help="another library's small jobs. It is given small-ppo or small-sac, trains for "
        '300,000 or 10,000 steps, and prints {"speed": STEPS_A_SECOND}. Needs Linux',
    )
    return parser.parse_args()


def main():
    options = parse_arguments()
    parts = [part for part in options.only if part not in options.skip]
    results = Results(options.results)
    if cases := [case for part in parts if part != "objectives" for case in cases_of(part)]:
        results.measure_limits(cases)
    for part in parts:
        if part in LIBRARIES:
            results.measure(part, beside_libraries(part, options.skip), options.rounds)
        if part in PEER_STEPS and options.peer:
            contestants = beside_the_peer(part, options.peer)
            results.measure(f"{part}, beside the peer", contestants, options.rounds)
        if part == "job":
            results.measure(part, whole_job(), options.rounds)
    if cases:
        results.measure_limits([])
    if results.parts:
        print(f"rollwright ran on {results.parts['limits']['path']}.")
        for print_table in (print_speeds, print_limits, print_peer, print_job):
            print_table(results)
    if "objectives" in parts:
        objectives(options.rounds)


if __name__ == "__main__":
    main()
