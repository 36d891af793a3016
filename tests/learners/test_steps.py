"""A subclass that overrides one named step gets that change, or one error that names the step."""

import ast
import importlib
import inspect
import shutil
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest

import rollwright as rw
from tests.instruments import logged, same_bits, stepped

_OF_CRITICS = ["build_actor", "build_critics", "optimizer", "choose_action", "combine_critics"]
_OF_CRITICS += ["critic_target", "critic_loss", "update_targets"]
_OF_SAC = [*_OF_CRITICS, "actor_objective", "actor_loss", "temperature", "temperature_loss"]
_OF_PPO = ["build_networks", "optimizer", "compute_advantages", "policy_loss", "value_loss"]
_OF_DQN = ["build_network", "optimizer", "exploration_rate", "critic_target", "critic_loss"]
_OF_DQN += ["update_targets"]
STEPS = {
    "PPO": _OF_PPO,
    "A2C": _OF_PPO,
    "DQN": _OF_DQN,
    "Rainbow": _OF_DQN,
    "OffPAC": [*_OF_DQN, "probabilities", "actor_loss"],
    "SAC": _OF_SAC,
    "RiskSAC": [*_OF_SAC, "model_loss", "variance_loss"],
    "TD3": [*_OF_CRITICS, "target_action", "actor_objective"],
    "AWAC": [*_OF_CRITICS, "compute_advantages", "advantage_weights", "actor_loss"],
}
DISCRETE = ("PPO", "A2C", "DQN", "Rainbow", "OffPAC")
REPLAY = {"buffer_size": 200, "batch_size": 16, "learning_starts": 20}
SETTINGS = {
    "PPO": {"n_steps": 16, "batch_size": 16, "n_epochs": 1},
    "A2C": {},
    "DQN": {**REPLAY, "target_update_interval": 8},
    "Rainbow": {**REPLAY, "target_update_interval": 8, "support_dim": 5},
    "OffPAC": {**REPLAY, "train_freq": 4, "target_update_interval": 2},
    "RiskSAC": {**REPLAY, "support_dim": 5},
    "AWAC": {**REPLAY, "cloning_steps": 0, "offline_steps": 0},
}
ROWS = np.random.default_rng(0).uniform(-1, 1, (16, 3)).astype(np.float32)
ONES = np.ones(16, np.float32)
BATCH = rw.Batch(ROWS, ROWS[:, :1], ONES, ROWS[::-1], ONES < 0, ONES < 0, {}, ONES / 2, ONES, None)


def agent(name, kind=None, *, backend="auto", **changes):
    """A tiny agent of a shipped learner, or of a subclass of it."""
    network = {"net_arch": [16], **changes.pop("policy_kwargs", {})}
    settings = {**SETTINGS.get(name, REPLAY), "policy_kwargs": network, **changes}
    if name == "AWAC":
        settings["demonstrations"] = rw.collect(lambda _: [1.0], "Pendulum-v1", steps=16, seed=0)
    learner = (kind or getattr(rw.learners, name))(**settings)
    env = "CartPole-v1" if name in DISCRETE else "Pendulum-v1"
    return rw.Agent(learner, env, backend=backend, seed=0)


def altered(step, result, arguments):
    """Something else that the step could have returned."""
    if step == "update_targets":
        return arguments[0]
    if step.startswith("build"):
        return jax.tree.map(lambda leaf: 2 * leaf if eqx.is_array(leaf) else leaf, result)
    if step == "probabilities":
        return jnp.array([0.01, 0.99])
    if step == "exploration_rate":
        return 1 - result
    return (-result[0], result[1]) if isinstance(result, tuple) else -result


def with_switches(parent, steps):
    """A subclass with a hyperparameter for each step, which alters its result. One program then
    serves for every step."""

    def override(step):
        def method(self, *arguments):
            is_on = getattr(self, f"alter_{step}") > 0
            if step == "optimizer":
                self = self.with_traced(learning_rate=self.learning_rate * (1 + is_on))
                return parent.optimizer(self, *arguments)
            result = getattr(parent, step)(self, *arguments)
            other = altered(step, result, arguments)
            if step.startswith("build"):
                return other if is_on else result
            return jax.tree.map(
                lambda new, old: jnp.where(is_on, new, old) if eqx.is_array(old) else old,
                other,
                result,
            )

        return method

    switches = [f"alter_{step}" for step in steps]
    members = {step: override(step) for step in steps} | dict.fromkeys(switches, 0.0)
    members |= {"__annotations__": dict.fromkeys(switches, float), "__module__": __name__}
    return type("Mine", (parent,), members)


@pytest.mark.parametrize(
    "name",
    [
        *("PPO", "A2C", "DQN", "SAC", "TD3"),
        *(pytest.param(name, marks=pytest.mark.long) for name in ("OffPAC", "RiskSAC", "AWAC")),
    ],
)
def test_an_override_of_each_step_takes_effect(name):
    kind = with_switches(getattr(rw.learners, name), STEPS[name])
    critics = {} if name in DISCRETE else {"n_critics": 2}

    def trained(**switch):
        return agent(name, kind, policy_kwargs=critics, **switch).learn(32)

    plain = trained()
    assert same_bits(plain, trained())
    for step in STEPS[name]:
        assert not same_bits(plain, trained(**{f"alter_{step}": 1})), step


@pytest.mark.parametrize("name", STEPS)
def test_the_table_and_the_manual_have_every_step(name):
    members = inspect.getmembers(getattr(rw.learners, name), inspect.isfunction)
    assert {step for step, each in members if hasattr(each, "_checked")} == set(STEPS[name])
    page = {"PPO": "on-policy", "A2C": "on-policy", "OffPAC": "offpac", "RiskSAC": "risk"}
    docs = Path(__file__).parents[2] / "docs"
    text = "".join(
        (docs / f"{each}.md").read_text() for each in {"off-policy", page.get(name, "algorithms")}
    )
    assert [step for step in STEPS[name] if f"`{step}(" not in text] == []


def spoiled(result):
    """With an axis too many, which would broadcast; or else of the wrong type."""
    if isinstance(result, tuple):
        return spoiled(result[0]), result[1]
    return result[..., None] if eqx.is_array(result) else None


@pytest.mark.parametrize(
    ("name", "step"),
    [(name, step) for name, steps in STEPS.items() for step in steps if name != "Rainbow"]
    + [("Rainbow", "critic_target")],
)
def test_an_override_of_the_wrong_shape_is_named(name, step):
    parent = getattr(rw.learners, name)

    def method(self, *arguments):
        return spoiled(getattr(parent, step)(self, *arguments))

    with pytest.raises(rw.RollwrightError, match=rf"^Mine\.{step} must return .*, but gave"):
        agent(name, type("Mine", (parent,), {step: method, "__module__": __name__})).learn(32)


@pytest.mark.parametrize(
    ("step", "method", "message"),
    [
        ("combine_critics", lambda self, values: values.min(), r"shape \(16,\), but gave float32"),
        ("combine_critics", lambda self, values: values.argmin(0), "floats .* but gave int32"),
        ("combine_critics", lambda self, values: np.median(values, 0), "raised .*use jax.numpy"),
        ("combine_critics", lambda self: 0, "raised TypeError"),
        ("combine_critics", staticmethod(jnp.min), "must be a method"),
        ("combine_critic", lambda self, values: values[0], "Did you mean combine_critics"),
        ("critic_loss", lambda self, *_: jnp.zeros(()), "a scalar loss and a dictionary"),
        ("critic_loss", lambda self, *_: (jnp.zeros(()), {}), r"'errors' of shape \(16,\)"),
        ("temperature_loss", lambda self, *_: (0.0, {"x": ONES}), r"'x' of shape \(\)"),
    ],
)
def test_other_mistakes_are_named_also_in_a_mixin(step, method, message):
    def make():
        mixin = type("Mixin", (), {step: method})
        bases, members = ((), {step: method}) if "mean" in message else ((mixin,), {})
        return type("Mine", (*bases, rw.learners.SAC), members)

    with pytest.raises(rw.RollwrightError, match=rf"Mine\.{step}\b.*{message}"):
        agent("SAC", make()).learn(32)


class MedianSAC(rw.learners.SAC):
    def combine_critics(self, values):
        return jnp.median(values, axis=0)


def test_the_median_of_three_critics_gives_the_target_and_the_actors_objective():
    linear = {"net_arch": [], "n_critics": 3}
    model = agent("SAC", MedianSAC, policy_kwargs=linear, ent_coef=0.0, learning_rate=0.0)
    arrays = {name: 0 * array for name, array in model.get_parameters().items()}
    for index, (online, target) in enumerate([(1, 40), (9, 10), (3, 20)]):
        arrays[f"networks.critics.heads.{index}.output.bias"] += online
        arrays[f"networks.target_critics.heads.{index}.output.bias"] += target
    model.set_parameters(arrays)
    metrics = stepped(model, BATCH).metrics
    assert metrics["critic_loss"] == pytest.approx(0.5 * (10**2 + 2**2 + 8**2))  # from 1 + 20/2
    assert metrics["actor_loss"] == pytest.approx(-3)


class Blend(rw.learners.SAC):
    pessimism: float = 1.0
    tau = 0.25
    policy_kwargs = {"n_critics": 3}  # noqa: RUF012

    def combine_critics(self, values):
        return self.pessimism * values.min(0) + (1 - self.pessimism) * values.max(0)

    def actor_loss(self, networks, batch, key):
        loss, metrics = super().actor_loss(networks, batch, key)
        return loss, {**metrics, "pessimism": self.pessimism}


def test_a_subclass_has_hyperparameters_and_defaults_of_its_own():
    assert (Blend().tau, Blend().policy_kwargs.n_critics, Blend(tau=0.5).tau) == (0.25, 3, 0.5)
    with pytest.raises(rw.RollwrightError, match="tau must be"):
        Blend(tau=2)
    model = agent("SAC", Blend, pessimism="lin_1")
    falling = logged(model, 40, log_every=4).column("train/pessimism")
    assert len(falling) > 1
    assert falling == sorted(set(falling), reverse=True)
    model.pessimism = 0.5
    model.save("agent")
    assert logged(rw.load("agent", learner=Blend), 32).column("train/pessimism")[-1] == 0.5


def test_a_subclasses_defaults_hold_where_the_library_would_choose():
    def mine(parent, **defaults):
        return type("Mine", (parent,), defaults)()

    network = Blend(policy_kwargs={"net_arch": [4]}).policy_kwargs
    assert (network.n_critics, network.net_arch["qf"]) == (3, (4,))
    assert Blend(policy_kwargs={"n_critics": 1}).policy_kwargs.n_critics == 1
    noisy = mine(rw.learners.Rainbow, exploration_final_eps=0.05)
    assert (noisy.exploration_initial_eps, noisy.exploration_final_eps) == (0, 0.05)
    assert mine(rw.learners.OffPAC, n_steps=7).n_steps == 7
    assert mine(rw.noise.NormalActionNoise, sigma=0.3).sigma == 0.3
    with pytest.raises(rw.RollwrightError, match="replay names another sampler"):
        mine(rw.learners.Rainbow, replay="uniform")
    with pytest.raises(AttributeError, match="tau cannot be assigned"):
        Blend().tau = 0.5


@pytest.mark.parametrize(
    ("name", "members", "advice"),
    [
        ("TD3", {"actor_loss": lambda self: 0}, "another learner. This one has: actor_objective"),
        ("PPO", {"critic_loss": lambda self: 0}, "another learner"),
        ("SAC", {"learning_rte": 0.1}, "Did you mean learning_rate"),
        ("SAC", {"n_critics": 3, "__annotations__": {"n_critics": int}}, "Write policy_kwargs"),
        ("DQN", {"reward_fn": lambda self, transition: 0}, "Give it to the agent"),
    ],
)
def test_a_member_that_would_change_nothing_is_refused(name, members, advice):
    parent, member = getattr(rw.learners, name), next(iter(members))
    with pytest.raises(rw.RollwrightError, match=rf"Nothing uses Mine\.{member}\..*{advice}"):
        type("Mine", (parent,), members)


def test_such_a_member_is_allowed_where_the_class_uses_it():
    class Mine(rw.learners.TD3):
        n_critics: int = 3

        def actor_loss(self):
            return -self.n_critics

        def actor_objective(self, networks, batch, action):
            return -self.actor_loss() * batch.reward

    assert Mine(n_critics=4).actor_objective(None, BATCH, None) == pytest.approx(4)
    shipped = (getattr(rw.learners, name) for name in rw.learners.__all__)
    members = (each for kind in shipped for each in inspect.getmembers(kind, inspect.isfunction))
    assert {name for name, each in members if hasattr(each, "_checked")} == rw.learners.step.SHIPPED


def test_offpac_starts_from_its_exploration_rate():
    class Calm(rw.learners.OffPAC):
        def exploration_rate(self, progress):
            return 0.125

    assert agent("OffPAC", Calm).networks.epsilon == 0.125


def test_dqn_keeps_all_that_update_targets_changes():
    class Resetting(rw.learners.DQN):
        def update_targets(self, networks, tau):
            return jax.tree.map(jnp.zeros_like, networks)

    model = agent("DQN")
    learner, state = Resetting(target_update_interval=8), model._engine.state.learner
    for steps, is_kept in [(7, True), (8, False)]:
        after = learner.after_steps(model.networks, state, steps, 0.0).networks
        assert any(map(np.any, jax.tree.leaves(after.q))) == is_kept


def test_a_method_cannot_take_a_settings_name():
    with pytest.raises(rw.RollwrightError, match="extra_loss is a setting"):
        type("Mine", (rw.learners.PPO,), {"extra_loss": lambda self, networks, batch: (0, {})})


@pytest.mark.parametrize("name", ["PPO", "DQN", "OffPAC"])
def test_an_overridden_act_is_used_everywhere(name):
    class Rightwards(getattr(rw.learners, name)):
        side: int = 0

        def act(self, networks, situation, key):
            return super().act(networks, situation, key)._replace(action=jnp.int32(self.side))

    options = {"evaluation_eps": 0.5} if name == "DQN" else {}
    model = agent(name, Rightwards, backend="gymnasium", side=1, **options).learn(16)
    taken = model.last_rollout() if name == "PPO" else model.replay_buffer.transitions()
    seen = np.random.default_rng(0).normal(size=(50, 4)).astype(np.float32)
    assert np.all(taken.action == 1)
    assert model.predict(seen)[0].all()
    assert rw.collect(model, steps=20).actions.all()
    found, wanted = (rw.evaluate(each, "CartPole-v1", 3, seed=0) for each in (model, lambda _: 1))
    assert found.mean == pytest.approx(wanted.mean, abs=1.5)
    rw.export(model, "policy.onnx")
    assert onnxruntime.InferenceSession("policy.onnx").run(None, {"observation": seen})[0].all()


def test_the_host_uses_a_step_that_act_calls_and_evaluation_eps_still_holds():
    class Random(rw.learners.DQN):
        def exploration_rate(self, progress):
            return jnp.where(progress < 2, 1.0, 0.0)

    never = {"exploration_initial_eps": 0, "exploration_final_eps": 0, "evaluation_eps": 0}
    model = agent("DQN", Random, backend="gymnasium", learning_starts=0, gradient_steps=0, **never)
    bias = "networks.q.stream.layers.1.bias"
    model.set_parameters(model.get_parameters() | {bias: np.float32([0, 99])})
    assert model.learn(100).replay_buffer.transitions().action.mean() == pytest.approx(0.5, abs=0.2)
    assert rw.collect(model, steps=20).actions.all()


class Biased(rw.networks.Dense):
    def __call__(self, inputs):
        return super().__call__(inputs) + np.float32([-99, 99])


def test_the_host_uses_a_replaced_layer():
    class Mine(rw.learners.PPO):
        def build_networks(self, *arguments):
            networks = super().build_networks(*arguments)
            return eqx.tree_at(
                lambda n: n.head.logits, networks, Biased(**vars(networks.head.logits))
            )

    assert np.all(agent("PPO", Mine, backend="gymnasium").learn(16).last_rollout().action == 1)


def test_the_host_uses_an_act_that_is_assigned_to_a_shipped_class(monkeypatch):
    monkeypatch.setattr(rw.learners.ActorCriticLearner, "act", lambda *_: rw.Decision(1))
    assert np.all(agent("PPO", backend="gymnasium").learn(16).last_rollout().action == 1)


class Quantiles(rw.learners.SAC):
    """TQC's outline: steps that agree on another shape declare it."""

    def build_critics(self, builder, actor):
        return builder.critics(actor, 2, outputs=5)

    @rw.learners.step.array(lambda batch: (len(batch.reward), 8))
    def critic_target(self, networks, batch, key):
        action, _ = networks.actor(batch.next_observation).sample(key)
        pooled = jnp.concatenate(networks.target_critics(batch.next_observation, action, None), -1)
        return batch.reward[:, None] + batch.discount[:, None] * pooled.sort()[:, :8]

    def critic_loss(self, networks, batch, target, key):
        action = networks.scale.to_unit(batch.action)
        errors = networks.critics(batch.observation, action, None)[..., None] - target[:, None]
        return (errors**2).mean(), {"errors": jnp.abs(errors).mean((0, 2, 3)), "top": target.max()}


def test_a_subclass_may_declare_another_shape_for_a_step():
    model = agent("SAC", Quantiles, policy_kwargs={"net_arch": []})
    arrays = {name: 0 * array for name, array in model.get_parameters().items()}
    for index in range(2):
        arrays[f"networks.target_critics.heads.{index}.output.bias"] += 5 * index + np.arange(5)
    model.set_parameters(arrays)
    assert stepped(model, BATCH).metrics["top"] == 1 + 7 / 2


FILES = sorted({Path(inspect.getfile(getattr(rw.learners, name))) for name in STEPS})


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_a_learners_file_imports_public_names_only(path):
    public = ["errors", "learners", "maths", "networks", "objectives", "replay"]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            assert not any(each.name.startswith("rollwright") for each in node.names)
        if isinstance(node, ast.ImportFrom) and (
            node.level or node.module.startswith("rollwright")
        ):
            if node.module == f"rollwright.settings.{path.stem}":
                continue
            assert node.module in ["rollwright", *(f"rollwright.{name}" for name in public)]
            assert {each.name for each in node.names} <= set(
                importlib.import_module(node.module).__all__
            )
        if isinstance(node, ast.Attribute) and node.attr.startswith("_"):
            is_pythons = node.attr.startswith("__") or node.attr == "_replace"
            assert is_pythons or f"def {node.attr}(" in path.read_text()


def test_a_copy_of_sacs_file_runs_outside_the_package(tmp_path, monkeypatch):
    shutil.copy(inspect.getfile(rw.learners.SAC), tmp_path / "copied_sac.py")
    monkeypatch.syspath_prepend(tmp_path)
    copy = importlib.import_module("copied_sac").SAC
    assert not issubclass(copy, rw.learners.SAC)
    assert same_bits(agent("SAC", copy).learn(32), agent("SAC").learn(32))


@pytest.mark.parametrize(
    "name",
    ["PPO", "RecurrentPPO", "A2C", "DQN", "Rainbow", "OffPAC", "SAC", "TD3", "DDPG", "RiskSAC"],
)
def test_a_learner_has_the_defaults_of_its_named_agent(name):
    env = "CartPole-v1" if name in (*DISCRETE, "RecurrentPPO") else "Pendulum-v1"
    learner = getattr(rw.learners, name)()
    named = getattr(rw, name)("MlpLstmPolicy" if "Recurrent" in name else "MlpPolicy", env, seed=0)
    assert named.get_learner() == learner
    assert same_bits(named, rw.Agent(learner, env, seed=0))
