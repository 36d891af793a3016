"""`rw.train`, `rw.resume`, `rw.sweep` and `rw.report`; fine-tuning, and extending."""

import importlib
import json
import subprocess
import sys
from pathlib import Path

import gymnasium
import pytest

import rollwright as rw
from rollwright.experiments import references
from rollwright.experiments.config import Config
from rollwright.experiments.reports.report import compare
from rollwright.experiments.run_folder import RunFolder
from rollwright.experiments.sweeps import shipping
from tests.experiments.sweeps.test_cluster import local_cluster
from tests.experiments.test_own_code import PPO, REPLAY, column, refusal, run
from tests.instruments import same_bits, small, small_ppo

pytestmark = pytest.mark.usefixtures("mine")

STILL = {"n_steps": 8, "steps": 32, "eval_episodes": 1, "eval_every": 32}
SCRIPT = """
import json
import equinox
import gymnasium
import jax
import mine
import rollwright as rw

print("the script ran")

class Twice(mine.Still):
    factor: int
    def update(self, networks, *rest):
        update = super().update(networks, *rest)
        (factor,) = jax.tree.leaves(Factor(self.factor * Scale().by / 2))
        return update._replace(metrics={"reward": factor * update.metrics["reward"]})

class Rich(mine.Counter):
    pass

class Scale(equinox.Module):
    by: float = equinox.field(static=True, default=2.0)

class Factor(Scale):
    more: float
    def __init__(self, more):
        super().__init__()
        self.more = more

def paying(price):
    return lambda transition: price * transition.reward

rw.register("twice", Twice)
gymnasium.register("Rich-v0", "__main__:Rich", kwargs={"prize": 3})
mine.WEIGHT = 7
rewards = [paying(1), paying(5), mine.weighted]
runs = rw.sweep(
    algorithms="twice", environments="Rich-v0", grid={"reward_fn": rewards}, factor=2, seeds=2,
    n_steps=8, steps=16, eval_every=0, workers=1,
)
scores = rw.report(runs, metric="train/reward").scores
print(json.dumps({score.variant: score.runs for score in scores}))
"""


def test_a_script_without_a_main_guard_sends_its_code_to_workers(capsys):
    Path("script.py").write_text(SCRIPT)
    output = subprocess.check_output([sys.executable, "script.py"], text=True)
    assert output.count("the script ran") == 1
    scores = json.loads(output.splitlines()[-1])
    assert scores.pop("twice reward_fn=mine:weighted") == [2 * 3 * 7] * 2
    assert sorted(scores.values()) == [[2 * 3 * 1] * 2, [2 * 3 * 5] * 2]
    assert all(name.startswith("twice reward_fn=<lambda>#") for name in scores)
    folder = min(Path("runs").rglob("seed-0"))
    assert "(learner=Twice), and run folders hold no code" in refusal(f"evaluate {folder}", capsys)


def test_the_same_call_resumes_and_another_is_refused(capsys):
    mine = references.import_module("mine:")

    def call(price, **changes):
        settings = {"reward_fn": lambda transition: price * transition.reward, **STILL, **changes}
        callback = mine.Tally(8, until=24)
        return rw.train(mine.Still, mine.Counter, callback=callback, out="run", **settings)

    Path("crash").touch()
    with pytest.raises(KeyboardInterrupt):
        call(2)
    assert "make the same call again, with out='run'" in capsys.readouterr().err
    Path("crash").unlink()
    assert "callback=Tally, reward_fn=<lambda>" in refusal("resume run", capsys)
    with pytest.raises(rw.RollwrightError, match="other code for reward_fn"):
        call(3)
    with pytest.raises(rw.RollwrightError, match=r"with stride: 1\.0, but the call now says 2"):
        call(2, stride=2)
    assert call(2).score == 4
    assert call(2).load().num_timesteps == 32
    assert Path("tally.txt").read_text().split() == ["8", "16", "24", "32"]
    assert column("run/progress.csv", "train/reward") == [2] * 4

    code = "'{reward_fn: mine:weighted, callback: {name: mine:Tally, every: 8}}'"
    run(f"resume run --steps 40 --code {code}")
    assert "The code for reward_fn has changed" in capsys.readouterr().err
    assert column("run/progress.csv", "train/reward") == [2] * 4 + [0.5]
    assert rw.resume("run").settings["reward_fn"] == "mine:weighted"


def test_code_that_is_given_again_takes_only_the_place_of_what_is_missing():
    saved = {"algorithm": "ppo", "env": "Counter-v0"}
    saved["env_wrapper"] = ["gymnasium:Wrapper", {"name": "<python>:Short", "scale": 3}]
    saved["policy_kwargs"] = {"activation_fn": "<python>:softer", "net_arch": [3]}
    saved["callback"] = ["<python>:first", "<python>:second"]
    Config.resolve("ppo", "CartPole-v1", {"env_wrapper": "gymnasium:Wrapper"})

    def given(**code):
        return Config.from_saved(saved, Path("config.yaml"), code).described()

    now = given(env="mine:Counter-v0", env_wrapper="mine:Short", policy_kwargs="mine:softer")
    assert now["env_wrapper"] == ["gymnasium:Wrapper", {"name": "mine:Short", "scale": 3}]
    assert now["policy_kwargs"]["activation_fn"] == "mine:softer"
    with pytest.raises(rw.RollwrightError, match="Give the whole setting"):
        given(callback="mine:Tally")
    for other in ({"env": "CartPole-v1"}, {"learner": "mine:Hasty"}):
        with pytest.raises(rw.RollwrightError, match="A run keeps its other settings"):
            given(**other)


@pytest.mark.parametrize("changed", ["PRIZE", "GOES_ON"])
def test_a_changed_global_reaches_workers_in_a_callback_or_behind_an_id(changed, tmp_path):
    Path("theirs.py").write_text(
        "import mine\nPRIZE = GOES_ON = 1\ndef make(): return mine.Counter(PRIZE)\n"
        "def callback(local, everything): return GOES_ON\n"
    )
    theirs = references.import_module("theirs:")
    gymnasium.registry["Counter-v0"].entry_point = "theirs:make"
    flags = {"callback": theirs.callback} if changed == "GOES_ON" else {}
    setattr(theirs, changed, 0)
    parcel = shipping.Packer().pack([Config.resolve("ppo", "Counter-v0", flags)])
    setattr(theirs, changed, 1)  # as a worker imports it
    (config,) = shipping.unpack(parcel, tmp_path)
    if flags:
        assert config.run.callback[0].make()({}, {}) == 0
    else:
        assert gymnasium.make("Counter-v0").unwrapped.prize == 0


def test_a_run_is_not_repeated_or_joined_from_a_checkpoint_that_has_changed():
    Path("agent.zip").write_bytes(b"before")
    config = Config.resolve("ppo", "CartPole-v1", {"start_from": "agent.zip"}, preset="none")
    (folder := RunFolder(Path("run"))).create(config)
    folder.require_same(config, "the sweep")

    def repeated():
        return Config.resolve("ppo", "CartPole-v1", {}, folder.config, "none").run.start_from

    assert repeated() == "agent.zip"
    Path("agent.zip").write_bytes(b"trained for longer")
    with pytest.warns(UserWarning, match="not the agent that run started from"):
        assert Path(repeated()).read_bytes() == b"before"
    with pytest.raises(rw.RollwrightError, match="started from another agent"):
        folder.require_same(config, "the sweep")


def test_named_runs_are_seeds_though_each_began_from_its_own():
    for seed in range(2):
        start = {"start_from": f"first/seed-{seed}/model.zip", "seed": seed}
        (folder := RunFolder(Path(f"run/{seed}"))).create(
            Config.resolve("ppo", "CartPole-v1", start, preset="none")
        )
        folder.progress.write_text(f"time/total_timesteps,rollout/ep_rew_mean\n8,{seed}\n")
        folder.model.touch()
    (result,) = compare(["tuned=run"]).everything
    assert (result.variant, result.scores.tolist()) == ("tuned", [0, 1])


def test_code_that_failed_at_once_may_be_mended():
    with pytest.raises(rw.RollwrightError):
        rw.train("mine:Still", "mine:Counter", reward_fn=lambda t: [1, 2], out="run", **STILL)
    rw.train("mine:Still", "mine:Counter", reward_fn=lambda t: 9.0, out="run", **STILL)
    assert column("run/progress.csv", "train/reward") == [9] * 4


def test_a_digest_follows_the_code_and_the_values_that_it_uses():
    def digest(text):
        exec(text, space := {"__name__": "__main__"})
        return references.digest(space["f"])

    first = "A = {'k': 1}\nB = 1\ndef g(x): return x + A['k']\ndef f(x): return g(x) * 2\n"
    assert digest(first) == digest("\n# a comment\n" + first.replace("B = 1", "B = 2"))
    others = [first.replace(*edit) for edit in [("* 2", "* 3"), ("x + ", "x - "), (": 1", ": 2")]]
    assert len({*map(digest, [first, *others])}) == 4


def test_a_module_reaches_dask_workers_that_lack_it(tmp_path_factory, monkeypatch):
    home = Path.cwd()
    monkeypatch.chdir(elsewhere := tmp_path_factory.mktemp("elsewhere"))
    with local_cluster(1, elsewhere, processes=True) as cluster:
        monkeypatch.chdir(home)
        settings = {"env_wrapper": "mine:Short", "scheduler": cluster, **STILL}
        (done,) = rw.sweep(algorithms="mine:Still", envs="mine:Counter-v0", **settings)
    assert done.score == 2
    assert column(done.path / "progress.csv", "train/reward") == [10] * 4


def test_a_finished_run_is_extended_as_if_it_had_been_longer(capsys):
    run(f"train ppo CartPole-v1 {PPO} --steps 100 --out run")
    run("resume run --steps 256")
    assert same_bits(rw.load("run/model.zip"), small_ppo().learn(256))
    assert column("run/progress.csv", "time/total_timesteps") == [64, 128, 192, 256]
    assert "at least the 256" in refusal("resume run --steps 200", capsys)

    network = "--policy-kwargs '{net_arch: [16]}'"
    run(f"train td3 Pendulum-v1 {REPLAY} {network} --steps 45 --out td3")
    longer = rw.resume("td3", steps=60)
    assert "at step 45" in capsys.readouterr().out
    assert same_bits(longer.load(), small("TD3", "Pendulum-v1").learn(60))


def test_seeds_are_fine_tuned_and_extended():
    mine = references.import_module("mine:")
    first = rw.train(mine.Still(stride=0.5, n_steps=8), mine.Counter, steps=32, out="first")
    rw.train(mine.Still, mine.Counter, start_from=first, steps=16, seeds=2, workers=1, out="next")
    Path("first/model.zip").unlink()
    for each in rw.resume("next", steps=24, workers=1):
        assert list(each.load().get_parameters().values()) == [(4 + 3) * 0.5]
        assert each.settings["steps"] == 24


def test_fine_tuning_takes_the_checkpoints_settings_and_state(capsys):
    small_ppo(gamma=0.9).learn(64).save("agent.zip")
    run(
        "train ppo CartPole-v1 --from agent.zip --steps 128 --learning-rate 1e-2 --seed 3 --out run"
    )
    by_hand = rw.load("agent.zip", learning_rate=1e-2, seed=3).learn(128)
    tuned = rw.load("run/model.zip")
    assert (tuned.gamma, tuned.num_timesteps) == (0.9, 128)
    assert same_bits(tuned, by_hand)
    assert "holds a ppo agent" in refusal("train a2c CartPole-v1 --from agent.zip", capsys)
    assert "absent.zip" in refusal("train ppo CartPole-v1 --from absent.zip", capsys)
    assert not Path("runs").exists()


def test_a_subclass_takes_its_parents_preset_except_for_its_own_defaults():
    references.import_module("mine:")
    hasty = importlib.import_module("mine").Hasty
    usual = rw.preset("ppo", "CartPole-v1")
    assert rw.preset(hasty, "CartPole-v1") == usual | {"learning_rate": 0.01}
    ours, theirs = (Config.resolve(each, "CartPole-v1", {}) for each in (hasty(gamma=0.5), "ppo"))
    assert ours.plain() == theirs.plain() | {"learning_rate": 0.01, "gamma": 0.5}
