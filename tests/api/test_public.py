"""The public API changes only on purpose, and all of it is described."""

import functools
import inspect
import pydoc
import re
from importlib import metadata

import pytest

import rollwright as rw
from rollwright.settings.declaration import Settings, declared
from tests.api import snapshot, surface

current = functools.cache(surface.current)


def test_nothing_that_was_promised_has_gone_or_changed():
    broken = [*snapshot.breaks(snapshot.recorded(), current())]
    assert not broken, "\n  ".join(["Users' programs would break:", *broken])


def test_every_addition_is_recorded():
    assert current() == snapshot.recorded(), (
        "If this is meant to be public, record it: python -m tests.api.snapshot. "
        "If not, give it an underscore."
    )


PROMISED = """
rw.Base: class
rw.Agent: class(rw.Base)
rw.Agent.steps: attribute
rw.Agent.learn: method
    total
    callback = None
    * sinks = ()
rollwright record: command
    RUN
    --fps = None
"""


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ("    * sinks = ()", "    * quiet = False\n    * sinks = ()", None),
        ("    * sinks", "    sinks", None),
        ("    total", "    total = 1", None),
        ("rw.Agent.learn", "rw.Base.learn", None),
        ("    --fps", "    --best = False\n    --fps", None),
        (": attribute", ": settable attribute\nrw.Agent.close: method", None),
        ("rw.Agent.steps: attribute", "", "rw.Agent.steps is gone"),
        (": attribute", ": method", "It is now: method"),
        ("class(rw.Base)", "class", "It is now: class"),
        ("* sinks", "* logs", "sinks is gone"),
        ("sinks = ()", "sinks = None", "the default of sinks was (), and is now None"),
        ("    callback", "    * callback", "callback is no longer argument number 2"),
        ("    callback", "    quiet = False\n    callback", "callback is no longer argument"),
        ("    * sinks", "    * name\n    * sinks", "name is new, and has no default"),
        (": attribute", ": attribute\nrw.Agent.plan: abstract method", "new and abstract"),
        ("--fps", "--rate", "--fps is gone"),
    ],
)
def test_the_comparison_tells_a_break_from_an_addition(old, new, problem):
    assert old in PROMISED
    found = [*snapshot.breaks(*map(snapshot.parse, (PROMISED, PROMISED.replace(old, new))))]
    assert [problem in each for each in found] == [True] if problem else not found


def test_a_break_is_recorded_only_with_its_upgrade_step():
    problems = ["rw.Agent.learn: sinks is gone", "rollwright record: --fps is gone"]
    changelog = "# Changelog\n## New\nCall `learn(logs=)` to record.\n## Old\n`record` has `--fps`."
    assert snapshot.unannounced(problems, changelog) == problems[1:]


def test_every_name_and_every_setting_is_described():
    for name, each in surface.exported():
        if callable(each):
            assert (each.__doc__ or "").partition("**Settings**")[0].strip(), name
        if isinstance(each, type) and issubclass(each, Settings | rw.Agent):
            for setting in (setting for group in each._groups() for setting in declared(group)):
                assert setting.summary, (name, setting.name)


def test_help_and_signatures_show_the_settings():
    shown = pydoc.plain(pydoc.render_doc(rw.PPO))
    assert "`n_epochs=10`: passes over each rollout" in shown
    assert '`policy_kwargs["ortho_init"]=True`' in shown
    assert re.search(r"learn\([\s|]*self,[\s|]*total_timesteps", shown)  # 3.13 breaks the line
    assert str(inspect.signature(rw.SelfPlay)).startswith("(policy, game, *, learner='ppo', ")
    assert str(inspect.signature(rw.noise.NormalActionNoise)) == "(mean=0.0, sigma=0.1)"
    assert [*inspect.signature(rw.objectives.Clip()).parameters] == ["sample"]
    assert {"clip_range", "n_envs", "learn"} <= {*dir(rw.PPO("MlpPolicy", "CartPole-v1"))}


@pytest.mark.parametrize("name", ["values", "update", "replace"])
def test_a_hyperparameter_may_not_hide_a_method(name):
    with pytest.raises(rw.RollwrightError, match=f"cannot have a setting called {name}"):
        type("Mine", (rw.Learner,), {"__annotations__": {name: float}, name: 0.5})


def test_settings_that_go_by_name_refuse_positions():
    for mistake in (
        lambda: rw.replay.Prioritized(0.5),
        lambda: rw.noise.NormalActionNoise(0, 1, 2),
    ):
        with pytest.raises(rw.RollwrightError, match="each argument once, by name"):
            mistake()


def test_the_version_is_the_installed_one():
    assert rw.__version__ == metadata.version("rollwright")
