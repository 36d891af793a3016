"""Targets that damage text: configs, sweep files, tracks, recordings and logs."""

import contextlib
import json
import re
from pathlib import Path

import numpy as np
import yaml

import rollwright as rw
from rollwright.experiments import runs
from rollwright.experiments.config import Config
from rollwright.experiments.reports import report
from rollwright.experiments.reports import report as page
from rollwright.experiments.reports.comparison import run_table, score_table
from rollwright.experiments.sweeps import file as sweep_file
from rollwright.storage import yaml_files
from tests.fixtures import facts
from tests.fuzzing import mutations

_RUN = facts.FOLDER / "format-1" / "run"
_CONFIGS = {
    "ppo": """
steps: 1e4
n-envs: 2
learning_rate: {start: 1e-3, end: 0}
normalize: {norm_obs: true, clip_obs: 5}
objective: {name: adaptivekl, kl_range: 0.01}
policy: MlpLstmPolicy
policy_kwargs:
  net_arch: {pi: [4], vf: [4]}
  lstm_hidden_size: 3
  optimizer_kwargs: {betas: [0.9, 0.99]}
env_kwargs: {max_episode_steps: 9, frame_stack: 2}
tasks: [Pendulum-v1, {g: 5}]
record_info: [cost]
""",
    "sac": """
buffer_size: 100
train_freq: [1, episode]
ent_coef: auto_0.1
replay: [{name: prioritized, alpha: 0.5}, reservoir]
action_noise: {name: normal, sigma: [0.1]}
policy_kwargs: {net_arch: [4], n_critics: 2, activation_fn: tanh}
""",
    "rarl": """
learner: ppo
disturbance: {name: action}
adversary_kwargs: {n_steps: 8, policy_kwargs: {net_arch: [4]}}
protagonist_updates: 2
policy_kwargs: {net_arch: [4]}
""",
}
_ZOO = """
default: &a
  n_timesteps: !!float 2e4
  policy: 'MlpPolicy'
Pendulum-v1:
  <<: *a
  learning_rate: lin_1e-3
  buffer_size: 100
  normalize: "{'norm_obs': True, 'norm_reward': False}"
  noise_type: 'normal'
  noise_std: 0.1
  frame_stack: 2
  env_wrapper: []
  replay_buffer_class: ReplayBuffer
  monitor_kwargs: dict(info_keywords=('cost',))
  policy_kwargs: "dict(net_arch=dict(pi=[4], qf=[4]), activation_fn=nn.ReLU)"
"""
_SWEEP = """
algorithms:
  - a2c: {n_steps: 8}
  - ppo:
      search:
        trials: 2
        space:
          learning_rate: {low: 1e-5, high: 1e-2, log: true}
          policy_kwargs.activation_fn: [tanh, relu]
environments: [CartPole-v1, {Pendulum-v1: {env_kwargs: {g: 5}}}]
seeds: [0, 1]
preset: none
steps: 1e3
grid:
  gamma: [0.9, 0.99]
"""


def _write_yaml(name, text, random):
    if random.random() < 0.4:
        Path(name).write_bytes(mutations.of_text(text, random))
    else:
        data = json.loads(json.dumps(yaml_files.parse(text, name)))
        Path(name).write_text(yaml.safe_dump(mutations.of_data(data, random), sort_keys=False))


def _require_repeatable(config):
    Path("again.yaml").write_text(config.to_yaml(), "utf-8")
    assert Config.load(Path("again.yaml")).to_yaml() == config.to_yaml()


def _built(algorithm, text, random):
    """Whatever is read gives a run folder's config that means the same, and an agent."""
    _write_yaml("config.yaml", text, random)
    config = Config.resolve(algorithm, "Pendulum-v1", {}, Path("config.yaml"), "none")
    _require_repeatable(config)
    runs.build(config).close()


def configs(random):
    _built(*random.choice(list(_CONFIGS.items())), random)


def zoo_files(random):
    _built("td3", _ZOO, random)


def sweep_files(random):
    _write_yaml("sweep.yaml", _SWEEP, random)
    for config in list(sweep_file.read(Path("sweep.yaml")).runs.values())[:1]:
        _require_repeatable(config)


_TRACKS = (
    "Run 2\nt,x,y\n0,1.5,-2\n1,2.5,-3e1\n2,3.25,4\n3,.5,5\n",
    "sep=;\r\nx;y\r\n1,5;2\r\n2,25;-3\r\n4;5,125\r\n",
    "# by hand\n-1 -2 3\n4 5.5 6\n7 8 9\n",
    '"a"\t"b"\tnote\n1\t2\tleft\n3\t4\tright\n',
)
_DUMP = "".join(f"Ball:{i}.5 2 1\tAction:0 0 {i}\tB0:3 4 1\tB1:5 6 0\t\n" for i in range(4))
_TABLE = (
    "episode_start,Action,Ball.row,Ball.column,Ball.attribute\n" + "1,0,1.5,2,1\n0,2,3,4,1\n" * 2
)


def tracks(random):
    """Every number that is read is in the file, with one decimal mark or the other."""
    Path("track.csv").write_bytes(
        data := mutations.of_text(random.choice((*_TRACKS, _DUMP)), random)
    )
    points, names = rw.skills.read_track("track.csv")
    assert points.ndim == 2
    assert points.size
    assert len(names) in (0, points.shape[1])
    text = data.decode("utf-16" if data[:2] == b"\xff\xfe" else "utf-8", "replace")
    written = set()
    for mark in ".,":
        for found in re.finditer(rf"[\d{mark}]+([eE][-+−]?\d+)?", text):
            with contextlib.suppress(ValueError):
                written.add(float(found[0].replace(",", ".").replace("−", "-")))
    assert set(np.abs(points).flat) <= written - {np.inf}


def recordings(random):
    """Whatever is read is the same when it is written and read again."""
    Path("play").write_bytes(mutations.of_text(random.choice((_DUMP, _TABLE)), random))
    first = rw.skills.Recording.read("play")
    first.write("again.csv")
    np.testing.assert_equal(vars(rw.skills.Recording.read("again.csv")), vars(first))


def _comparison(random):
    monitor = (
        '#{"t_start": 10.5, "env_id": "CartPole-v1"}\nr,l,t\n9.0,9,0.1\n20.0,20,0.3\n12,12,0.4\n'
    )
    files = {"sb3/0.monitor.csv": monitor, "sb3/1.monitor.csv": monitor}
    for run in "ab":
        files |= {
            f"{run}/{name}": (_RUN / name).read_text() for name in ("config.yaml", "progress.csv")
        }
        files[f"{run}/model.zip"] = ""
    for name, text in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    name = random.choice(("sb3/0.monitor.csv", "a/progress.csv", "a/config.yaml"))
    if name.endswith("yaml"):
        _write_yaml(name, files[name], random)
    elif "monitor" in name and random.random() < 0.3:
        header, rest = monitor[1:].split("\n", 1)
        Path(name).write_bytes(b"#" + mutations.of_json(header, random) + f"\n{rest}".encode())
    else:
        Path(name).write_bytes(mutations.of_text(files[name], random))
    return report.compare(["."], at=random.choice((None, None, 60)))


def logs(random):
    """One damaged run leaves the others in the report, and no score is infinite."""
    comparison = _comparison(random)
    assert all(np.isfinite(result.scores).all() for result in comparison.everything)
    assert "b" in [row[2] for row in run_table(comparison).rows]
    assert page.render(comparison, {})
    assert score_table(comparison, with_settings=True).to_csv()


def drawn_logs(random):
    assert report.write(_comparison(random), Path("report")).stat().st_size
