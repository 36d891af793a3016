"""A user's learner or agent class: by name, in checkpoints, and never mistaken for another."""

import ast
import enum
import json
import re
import sys
import zipfile
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import rollwright as rw
from rollwright import registry
from rollwright.storage import checkpoint, names
from tests.instruments import CompiledCounter, Recorder, same_bits, small_ppo

SMALL = {"n_envs": 4, "n_steps": 16, "batch_size": 32, "n_epochs": 2, "seed": 0}
OBSERVATIONS = np.random.default_rng(0).normal(size=(50, 4))


class Stubborn(rw.learners.PPO):
    choice: int = 1

    def act(self, networks, situation, key):
        decision = super().act(networks, situation, key)
        return decision._replace(action=jnp.full_like(decision.action, self.choice))


class Other(rw.learners.PPO):
    pass


@pytest.fixture(autouse=True)
def shipped_names(monkeypatch):
    """Gives a function that forgets what the test has registered, as a new process would."""
    shipped = dict(registry._entries)

    def forget():
        monkeypatch.setattr(registry, "_entries", dict(shipped))

    forget()
    return forget


def choices(model):
    return set(model.predict(OBSERVATIONS)[0].tolist())


def test_a_name_a_class_and_an_instance_make_the_same_agent():
    rw.register("stubborn_ppo", Stubborn)
    own = {name: SMALL[name] for name in ("n_steps", "batch_size", "n_epochs")}
    made = [
        rw.make_agent("Stubborn-PPO", "CartPole-v1", choice=0, **SMALL),
        rw.make_agent(Stubborn, "CartPole-v1", choice=0, **SMALL),
        rw.make_agent(Stubborn(choice=0, **own), "CartPole-v1", n_envs=4, seed=0),
    ]
    assert [(choices(each), each.n_steps, each.n_envs) for each in made] == [({0}, 16, 4)] * 3
    for shipped in ("ppo", rw.learners.PPO, rw.PPO):
        model = rw.make_agent(shipped, "CartPole-v1", **SMALL)
        assert type(model) is rw.PPO
        assert same_bits(model, small_ppo())


def test_a_name_may_stand_for_a_module_that_is_imported_on_first_use(monkeypatch):
    Path("late_learner.py").write_text("import rollwright as rw\nclass Late(rw.learners.A2C): ...")
    monkeypatch.syspath_prepend(Path.cwd())
    rw.register("late", "late_learner:Late")
    assert "late_learner" not in sys.modules
    rw.make_agent("late", "CartPole-v1").save("late")
    assert type(rw.load("late").get_learner()) is sys.modules.pop("late_learner").Late


@pytest.mark.parametrize(
    ("name", "learner", "message"),
    [
        ("PPO", Stubborn, "'PPO' is taken by rollwright.learners.ppo:PPO"),
        ("mine", rw.PPO, r"PPO is not a subclass of rw.Learner. .* subclass rw.learners.PPO"),
        ("mine", Stubborn(), "is not a subclass of rw.Learner"),
        ("mine", "a path/to.py", 'Register a class, or "module:object"'),
        ("my:name", Stubborn, "name must be a word"),
    ],
)
def test_a_wrong_registration_is_refused(name, learner, message):
    with pytest.raises(rw.RollwrightError, match=message):
        rw.register(name, learner)


def test_a_registered_module_that_is_missing_is_named():
    rw.register("gone", "no_such_learner_module:Gone")
    with pytest.raises(rw.RollwrightError, match="Cannot import no_such_learner_module:Gone"):
        rw.make_agent("gone", "CartPole-v1")


def test_a_subclass_of_a_shipped_learner_never_opens_as_its_parent():
    rw.make_agent(Stubborn, "CartPole-v1", choice=0, policy_kwargs={"net_arch": [3]}).save("own")
    for load in (rw.load, rw.PPO.load, rw.Agent.load):
        with pytest.raises(rw.RollwrightError, match=r"rw.load\(path, learner=Stubborn\)"):
            load("own")
    for learner in (Stubborn, Stubborn()):
        assert choices(rw.load("own", learner=learner)) == {0}
    with pytest.warns(UserWarning, match=r"saved by Stubborn, but goes on as .*PPO, as asked"):
        assert choices(rw.load("own", learner=rw.learners.PPO)) == {0, 1}


def test_a_class_that_has_its_parents_name_is_not_its_parent():
    rw.make_agent(type("PPO", (Stubborn,), {}), "CartPole-v1").save("own")
    with pytest.raises(rw.RollwrightError, match=r"learner \(PPO\)"):
        rw.load("own")


def test_a_registered_name_opens_by_itself_but_only_as_the_class_that_saved(shipped_names):
    rw.register("mine", Stubborn)
    rw.make_agent("mine", "CartPole-v1", choice=0).save("own")
    assert choices(rw.load("own")) == {0}
    shipped_names()
    with pytest.raises(rw.RollwrightError, match=r"rw.register\('mine', Stubborn\)"):
        rw.load("own")
    rw.register("mine", Other)
    with pytest.raises(rw.RollwrightError, match=r"saved by Stubborn, but .* stands for Other"):
        rw.load("own")


def test_nothing_is_imported_on_a_files_word(monkeypatch):
    Path("named_in_a_file.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(Path.cwd())
    small_ppo().save("good")
    for field in ("algorithm", "learner_name"):
        with zipfile.ZipFile("good.zip") as good, zipfile.ZipFile("bad.zip", "w") as bad:
            members = {name: good.read(name) for name in good.namelist()}
            manifest = json.loads(members["manifest.json"]) | {field: "named_in_a_file:Mine"}
            for name, content in (members | {"manifest.json": json.dumps(manifest)}).items():
                bad.writestr(name, content)
        with pytest.raises(rw.RollwrightError, match="named_in_a_file:Mine"):
            rw.load("bad.zip")


def test_a_shipped_agents_checkpoint_goes_on_as_a_variant_if_asked():
    (baseline := small_ppo()).save("baseline")
    variant = rw.load("baseline", learner=Stubborn)
    assert (type(variant), choices(variant), variant.n_steps) == (rw.Agent, {1}, 16)
    assert same_bits(variant, baseline)
    with pytest.raises(rw.RollwrightError, match=r"write rw.load\(path, learner=Stubborn\)"):
        rw.PPO.load("baseline", learner=Stubborn)


def test_code_within_a_variants_settings_is_asked_for_again():
    def squashed(x):
        return x / (1 + abs(x))

    options = {"activation_fn": squashed}
    (model := rw.Agent(Other(policy_kwargs={"net_arch": [3], **options}), "CartPole-v1")).save(
        "own"
    )
    with pytest.raises(rw.RollwrightError, match=r"activation_fn'\] \(squashed\)"):
        rw.load("own", learner=Other)
    assert same_bits(rw.load("own", learner=Other, policy_kwargs=options), model)


def test_an_instance_that_lacks_a_saved_loss_does_not_train_without_it():
    rw.Agent(Other(extra_loss=lambda networks, batch: 0.0), "CartPole-v1").save("own")
    with pytest.raises(rw.RollwrightError, match=r"To train on, .* extra_loss"):
        rw.load("own", learner=Other()).learn(1)


def test_a_subclass_of_an_agent_that_behaves_differently_opens_only_as_itself():
    class Contrary(rw.PPO):
        def predict(self, *args, **kwargs):
            action, state = super().predict(*args, **kwargs)
            return 1 - action, state

    class Handy(rw.PPO):
        def __init__(self, env):
            super().__init__("MlpPolicy", env, gamma=0.5)

        def describe(self):
            return "changes nothing"

    Contrary("MlpPolicy", "CartPole-v1").save("contrary")
    for load in (rw.load, rw.PPO.load, Handy.load):
        with pytest.raises(rw.RollwrightError, match=r"Contrary.load\(path\)"):
            load("contrary")
    assert type(Contrary.load("contrary")) is Contrary
    with pytest.raises(rw.RollwrightError, match=r"Contrary is not a subclass of rw.Learner"):
        rw.SelfPlay("MlpPolicy", "rollwright/SlimeVolley-v0", learner=Contrary)
    Handy("CartPole-v1").save("handy")
    assert rw.load("handy").gamma == 0.5


def test_a_registered_learner_can_have_sb3s_constructor():
    rw.register("stubborn", Stubborn)

    class StubbornPPO(rw.NamedAgent):
        algorithm = "stubborn"

    StubbornPPO("MlpPolicy", "CartPole-v1", choice=0).save("own")
    assert "choice=1" in StubbornPPO.__doc__
    assert (type(loaded := rw.load("own")), choices(loaded)) == (StubbornPPO, {0})


def test_a_constructor_that_is_defined_again_replaces_the_earlier_one():
    rw.register("again", Other)
    for _ in range(2):  # as when a notebook's cell is run again

        class Again(rw.NamedAgent):
            algorithm = "again"

    assert type(rw.make_agent("again", "CartPole-v1")) is Again
    with pytest.raises(rw.RollwrightError, match=r"Mine.algorithm must be a name"):
        type("Mine", (rw.NamedAgent,), {"algorithm": Other})


def test_a_variant_of_dqn_has_its_exploration_rate():
    class Plain(rw.learners.DQN):
        pass

    class Cooling(rw.learners.DQN):
        heat: float = "lin_0.25"

        def exploration_rate(self, progress):
            return self.heat + 0 * progress

    plain, cooling = (rw.Agent(kind(buffer_size=10), "CartPole-v1") for kind in (Plain, Cooling))
    plain.total_timesteps = cooling.total_timesteps = 100
    assert (plain.exploration_rate, cooling.exploration_rate) == (1, 0.25)
    plain.exploration_rate = 0.5
    assert (plain.exploration_rate, plain.get_learner().exploration_final_eps) == (0.5, 0.5)
    for model in (cooling, small_ppo()):
        with pytest.raises(rw.RollwrightError, match="explores in a way of its own"):
            model.exploration_rate = 0.5
    assert not hasattr(small_ppo(), "exploration_rate")


def test_a_users_hyperparameter_may_be_called_exploration_rate():
    class Exploring(Recorder):
        exploration_rate: float = 0.125

    model = rw.Agent(Exploring(), CompiledCounter())
    model.exploration_rate *= 2
    assert model.get_learner().exploration_rate == 0.25


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("optimizer", "never call .*optimizer, which is a method of the learner, PPO"),
        ("train", "learn never calls .*train"),
        ("lr_schedule", "Assign model.learning_rate"),
    ],
)
def test_code_that_training_would_never_call_is_refused(name, message):
    with pytest.raises(rw.RollwrightError, match=message):
        type("Mine", (rw.PPO,), {name: lambda self: None})("MlpPolicy", "CartPole-v1")
    with pytest.raises(rw.RollwrightError, match=message):
        setattr(small_ppo(), name, lambda: None)


def test_an_agents_subclass_cannot_hide_a_setting():
    with pytest.raises(rw.RollwrightError, match=r"Mine.gamma only hides a setting"):
        type("Mine", (rw.PPO,), {"gamma": 0.5})("MlpPolicy", "CartPole-v1")


def test_a_keyword_that_names_both_a_hyperparameter_and_an_agents_setting_is_refused():
    class Planning(Recorder):
        horizon: int = 2

    with pytest.raises(rw.RollwrightError, match="horizon is a setting of every agent, and of"):
        rw.make_agent(Planning, CompiledCounter(), horizon=4)


def test_a_saved_schedule_is_not_taken_for_the_default_one():
    class Scheduled(Recorder):
        rate: float = lambda remaining: remaining

    rw.Agent(Scheduled(rate=lambda remaining: 3 * remaining), CompiledCounter()).save("own")
    assert rw.load("own", learner=Scheduled).rate(0.5) == 1.5


def test_a_renamed_field_keeps_its_name_in_files(monkeypatch):
    monkeypatch.setitem(names.STORED, "Policy.networks", "weights")
    monkeypatch.setitem(names.STORED, "Progress.episodes", "games")
    names.stored.cache_clear()
    try:
        rw.Agent(Recorder(n_steps=4), CompiledCounter(2)).learn(4).save("model")
        saved = checkpoint.read("model")
        assert "weights" in saved.parts["policy"]
        assert saved.manifest["run"]["games"] == 2
        assert rw.load("model", learner=Recorder).num_episodes == 2
    finally:
        names.stored.cache_clear()


def test_nothing_outside_the_agents_package_touches_an_agents_private_members():
    source = Path(rw.__file__).parent
    outside = (path for path in source.rglob("*.py") if path.parent != source / "agents")
    trees = {path.relative_to(source): ast.parse(path.read_text()) for path in outside}
    del trees[Path("skills/learning/evolution.py")]  # its `agent` is its own CMAES, not an Agent
    private = {*vars(small_ppo()), *vars(rw.Agent), *vars(rw.NamedAgent), *vars(rw.Regime)}
    private = {name for name in private if name.startswith("_") and not name.endswith("__")}
    private -= {"_groups", "_takes_more"}  # settings and agents both describe their keywords so
    assert {"_engine", "_trainer", "_require_env"} <= private

    def reaches(node, in_agent):
        """Within an agent's subclass, through `self`; elsewhere, through what is called one."""
        if isinstance(node, ast.Attribute) and node.attr in private:
            owner = ast.unparse(node.value)
            if owner in ("self", "cls", "super()"):
                return in_agent
            return node.attr == "_engine" or re.search("model|agent|policy|adversary", owner)
        is_override = isinstance(node, ast.FunctionDef) and in_agent and node.name in private
        return is_override or (isinstance(node, ast.Constant) and node.value == "_engine")

    def lines(node, in_agent=False):
        if isinstance(node, ast.ClassDef):
            in_agent = bool({"Agent", "NamedAgent", "Regime"} & {*map(ast.unparse, node.bases)})
        if reaches(node, in_agent):
            yield node.lineno
        for child in ast.iter_child_nodes(node):
            yield from lines(child, in_agent)

    offences = "model._ready()\nx._engine\nclass A(Regime):\n  def f(self): self._env"
    assert list(lines(ast.parse(offences))) == [1, 2, 4]
    assert not [f"{path}:{line}" for path, tree in trees.items() for line in lines(tree)]


class Pace(enum.Enum):
    SLOW, FAST = 1, 2


class Weighted(rw.learners.A2C):
    weights: np.ndarray = np.ones(2)
    pace: Pace = Pace.SLOW


@pytest.mark.parametrize("changed", [{"weights": np.array([1.0, 2.0])}, {"pace": Pace.FAST}])
def test_a_hyperparameter_that_no_file_holds_is_not_taken_for_its_default(changed):
    rw.Agent(Weighted(), "CartPole-v1").save("usual.zip")
    assert rw.load("usual.zip", learner=Weighted).pace is Pace.SLOW
    rw.Agent(Weighted(**changed), "CartPole-v1").save("changed.zip")
    ((name, value),) = changed.items()
    with pytest.raises(rw.RollwrightError, match=f"pass these to load.. again: {name}"):
        rw.load("changed.zip", learner=Weighted).learn(1)
    assert np.all(getattr(rw.load("changed.zip", learner=Weighted, **changed), name) == value)
