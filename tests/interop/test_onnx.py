from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

import rollwright as rw
from rollwright import registry
from rollwright.cli.main import main
from rollwright.interop.onnx import primitives
from rollwright.interop.onnx.export import export, open_session
from rollwright.interop.onnx.translation import translate
from rollwright.settings.networks import ACTIVATIONS
from tests.probes import FewLegal, Strict

ROWS = 32  # as in the check at export, so that predict compiles once
VECTOR = spaces.Box(-3, 3, (3,))
FAR = spaces.Box(990, 1010, (3,), np.float64)
CHOICE = spaces.Discrete(5, start=-2)
TORQUES = spaces.Box(np.float32([-2, 10]), np.float32([3, 14]))
NESTED = spaces.Dict(
    pair=spaces.Tuple([spaces.Discrete(7, start=2), spaces.MultiBinary([2, 2])]),
    grid=spaces.MultiDiscrete([[2, 3], [4, 1]], start=[[5, -1], [0, 2]]),
    narrow=spaces.Box(-0.1, 0.3, (2, 2), np.float64),
    whole=spaces.Box(-2, 3, (), np.int16),
)
SMALL = {"policy_kwargs": {"net_arch": [16]}}
REPLAY = {"buffer_size": 200, **SMALL}
MEMORY = {"policy_kwargs": {"net_arch": [8], "lstm_hidden_size": 8, "n_lstm_layers": 2}}


def scrambled(model):
    """New weights give almost the same action everywhere, which any export would match."""
    random, parameters = np.random.default_rng(0), model.get_parameters()
    for name, array in parameters.items():
        if "normalizer" in name and name.endswith(("mean", "variance")):
            parameters[name] = array + (1000 if name.endswith("mean") else 15)
        elif name.endswith("weight"):
            noise = random.normal(size=array.shape) / np.sqrt(array.shape[-2])
            parameters[name] = (array + noise).astype(np.float32)
        elif name.endswith("bias"):
            parameters[name] = random.normal(0, 0.05, array.shape).astype(np.float32)
    model.set_parameters(parameters)
    return model


def named(prefix, value):
    if not isinstance(value, dict | tuple):
        return {prefix: value}
    parts = value.items() if isinstance(value, dict) else enumerate(value)
    return {k: v for key, part in parts for k, v in named(f"{prefix}.{key}", part).items()}


def run(session, inputs):
    types = {"float": np.float32, "int64": np.int64, "uint8": np.uint8, "bool": bool}
    feed = {p.name: np.asarray(inputs[p.name], types[p.type[7:-1]]) for p in session.get_inputs()}
    names = [port.name for port in session.get_outputs()]
    return dict(zip(names, session.run(None, feed), strict=True))


def assert_acts_like_predict(model, space=None, masks=False):
    export(model, "policy.onnx", masks=masks)
    session = open_session(Path("policy.onnx").read_bytes())
    ports = {port.name: port.shape for port in session.get_inputs()}
    space, random = batch_space(space or model.observation_space, ROWS), np.random.default_rng(1)
    space.seed(1)
    ours, theirs = None, np.zeros((ROWS, ports.get("state", [0, 0])[1]))
    for step in range(4):
        observation, more = space.sample(), {"episode_start": random.random(ROWS) < 0.3**step}
        if masks:
            more["action_masks"] = np.arange(ports["action_masks"][1]) % 2 == [[step % 2]] * ROWS
            more["action_masks"] |= random.random((ROWS, 1)) < 0.2
        if "reward" in ports:
            more |= {"reward": random.random(ROWS), "done": random.random(ROWS) < 0.5}
        action, ours = model.predict(observation, ours, deterministic=True, **more)
        inputs = named("observation", observation) | more | {"state": theirs}
        found = run(session, inputs)
        alone = run(session, {name: rows[3:4] for name, rows in inputs.items()})
        theirs = found.pop("next_state", theirs)
        assert found.keys() == named("action", action).keys()
        for name, wanted in named("action", action).items():
            np.testing.assert_allclose(found[name], wanted, rtol=0, atol=1e-4)
            np.testing.assert_allclose(alone[name], wanted[3:4], rtol=0, atol=1e-4)
    assert any(np.ptp(rows, axis=0).max() > 0.01 for rows in found.values())
    return found


def demonstrations():
    return rw.collect("random", Strict(VECTOR, TORQUES), steps=20, seed=0)


AGENTS = {
    "ppo": lambda: rw.PPO("MlpPolicy", Strict(FAR, TORQUES), normalize=True, use_sde=True),
    "a2c": lambda: rw.A2C("MultiInputPolicy", Strict(NESTED, NESTED), **SMALL),
    "ppo_lstm": lambda: rw.RecurrentPPO("MlpLstmPolicy", Strict(VECTOR, TORQUES), **MEMORY),
    "dqn": lambda: rw.DQN("MlpPolicy", Strict(FAR, CHOICE), normalize=True, **REPLAY),
    "rainbow": lambda: rw.Rainbow("MlpPolicy", Strict(VECTOR, CHOICE), **REPLAY),
    "offpac": lambda: rw.OffPAC("MlpPolicy", Strict(CHOICE, CHOICE), **REPLAY),
    "sac": lambda: rw.SAC("MlpPolicy", Strict(VECTOR, TORQUES), use_sde=True, **REPLAY),
    "td3": lambda: rw.TD3("MlpPolicy", Strict(NESTED, spaces.Tuple([TORQUES, VECTOR])), **REPLAY),
    "ddpg": lambda: rw.DDPG(
        "MlpPolicy",
        Strict(VECTOR, TORQUES),
        action_noise=rw.noise.OrnsteinUhlenbeckActionNoise(np.zeros(2), np.ones(2)),
        **REPLAY,
    ),
    "risk_sac": lambda: rw.RiskSAC(
        "MlpPolicy", Strict(VECTOR, TORQUES), min_v=-1, max_v=1, **REPLAY
    ),
    "awac": lambda: rw.AWAC("MlpPolicy", Strict(VECTOR, TORQUES), demonstrations(), **REPLAY),
    "iql": lambda: rw.IQL("MlpPolicy", Strict(VECTOR, TORQUES), demonstrations(), **REPLAY),
    "bc": lambda: rw.BC("MlpPolicy", Strict(VECTOR, TORQUES), demonstrations(), **REPLAY),
    "tqc": lambda: rw.TQC("MlpPolicy", Strict(VECTOR, TORQUES), **REPLAY),
    "crossq": lambda: rw.CrossQ("MlpPolicy", Strict(VECTOR, TORQUES), **REPLAY),
    "qrdqn": lambda: rw.QRDQN("MlpPolicy", Strict(VECTOR, CHOICE), **REPLAY),
    "trpo": lambda: rw.TRPO("MlpPolicy", Strict(VECTOR, CHOICE), **SMALL),
    "ars": lambda: rw.ARS("LinearPolicy", Strict(VECTOR, TORQUES)),
    "selfplay": lambda: rw.SelfPlay("MlpPolicy", "rollwright/SlimeVolley-v0", **SMALL),
    "mappo": lambda: rw.MAPPO("MlpPolicy", "rollwright/SlimeVolley-v0", player_ids=True, **SMALL),
    "rarl": lambda: rw.RARL("MlpPolicy", "Pendulum-v1", **SMALL),
    "reptile": lambda: rw.Reptile(
        "MlpPolicy", "rollwright/PointNavigation-v0", learner="td3", inner_steps=200, **REPLAY
    ),
    "rl2": lambda: rw.RL2("MlpGruPolicy", lambda seed: Strict(VECTOR, CHOICE), **MEMORY),
}


@pytest.mark.parametrize("name", registry.names())
def test_every_agent_and_regime_acts_like_predict(name):
    model = scrambled(AGENTS[name]())
    masks = name in ("dqn", "rainbow", "offpac")
    assert_acts_like_predict(model, VECTOR if name == "rl2" else None, masks)


def test_hybrid_actions_take_masks_and_stay_within_their_bounds():
    actions = spaces.Tuple([spaces.MultiDiscrete([2, 3], start=[4, -1]), NESTED["narrow"], CHOICE])
    model = scrambled(rw.PPO("MlpPolicy", Strict(VECTOR, actions), **SMALL))
    reals = assert_acts_like_predict(model, masks=True)["action.1"].astype(float)
    assert -0.1 <= reals.min() < -0.0999
    assert 0.2999 < reals.max() <= 0.3


@pytest.mark.parametrize("shape", [(2, 36, 40), (40, 36, 3)])
def test_pictures_go_in_as_bytes_and_through_real_convolutions(shape):
    seen = spaces.Dict(picture=spaces.Box(0, 255, shape, np.uint8), speed=VECTOR)
    assert_acts_like_predict(scrambled(rw.PPO("MultiInputPolicy", Strict(seen, TORQUES), **SMALL)))
    graph = onnx.load("policy.onnx").graph
    assert graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.UINT8
    assert [node.op_type for node in graph.node].count("Conv") == 3  # the critic's are left out


def layers():
    keys, nn = iter(jax.random.split(jax.random.key(0), 4)), eqx.nn
    convolve = nn.Conv2d(2, 4, 3, padding=1, dilation=2, groups=2, key=next(keys))
    pools = nn.MaxPool2d(2, 1, padding=1), nn.AvgPool2d(2, 2)
    attend = nn.MultiheadAttention(2, 6, key=next(keys))
    embed, norm = nn.Embedding(12, 3, key=next(keys)), nn.LayerNorm(72)
    return {
        "convolution": lambda x: pools[1](pools[0](convolve(x))),
        "attention": lambda x: attend(x[0], x[1], x[1], mask=jnp.tri(6, dtype=bool)),
        "embedding": lambda x: embed(x.reshape(12, 6).sum(1).argmin()),
        "norm": lambda x: norm(x.ravel()),
    }


FUNCTIONS = {
    **{name: getattr(jax.nn, name) for name in ACTIVATIONS},
    "exact gelu": lambda x: jax.nn.gelu(x, approximate=False),
    "arithmetic": lambda x: jnp.sin(x) * jnp.cos(x) + jnp.sign(x) * (2 + abs(x)) ** -2 + x % 0.7,
    "rounding": lambda x: jnp.floor(x) + 3 * jnp.ceil(x) + 9 * jnp.round(x) + 2.0**x,
    "flags": lambda x: jnp.where(
        x[0] > 0, ~(x[1] < 1) ^ (x[0] >= 1), (x <= 0).any(0) | (x > 0).all(0)
    ),
    "halves": lambda x: jnp.where(x > 0, x.astype("float16"), 0.5).astype("float32"),
    "empty": lambda x: jnp.concatenate([x.ravel(), x[:0].ravel()]),
    "axes": lambda x: jnp.pad(
        jnp.stack([x[0, ::-1, 1::2], x[1, :, :3]], 1).T, 1, constant_values=7
    ),
    "copies": lambda x: jnp.tile(jnp.cumsum(jnp.unstack(x)[1], 1), (2, 1)),
    "indexing": lambda x: x[:, np.array([4, 0, 4])][..., x[0, 0].argmax()],
    "along": lambda x: jnp.take_along_axis(x, x.argmax(1)[:, None], 1),
    "branches": lambda x: jax.lax.switch(x[0, 0, :3].argmax(), [jnp.sin, jnp.abs, jnp.exp], x),
    "shared": lambda x: jax.lax.cond(
        jnp.ones(2).sum() > 3,
        jnp.abs,
        jnp.negative,
        jax.lax.dynamic_slice_in_dim(x, jnp.int32(5), 2, 1),
    ),
}


def test_what_custom_networks_are_made_of_translates():
    functions = FUNCTIONS | layers()

    def everything(inputs):
        return {name: jax.vmap(lambda x, f=f: f(x))(inputs["x"]) for name, f in functions.items()}

    inputs = {"x": np.random.default_rng(0).normal(0, 2, (5, 2, 6, 6)).astype(np.float32)}
    found = run(open_session(translate(everything, inputs).SerializeToString()), inputs)
    for name, wanted in jax.jit(everything)(inputs).items():
        np.testing.assert_allclose(found[name], wanted, rtol=1e-5, atol=1e-5, err_msg=name)


class Custom(rw.Learner):
    """Counts its steps, from 10, and acts as it is told."""

    choose: object = None

    def init(self, observation_space, action_space, key):
        return np.ones(2, np.float32), None

    def initial_memory(self, networks):
        return {"count": jnp.int32(10), "last": jnp.zeros(3)}

    def act(self, networks, situation, key):
        memory = {"count": situation.memory["count"] + 1, "last": situation.observation}
        return rw.Decision(networks * self.choose(situation, key), memory)

    def update(self, networks, state, rollout, key, progress):
        return rw.Update(networks, state, {})


def custom(choose):
    return rw.Agent(Custom(choose=choose), Strict(VECTOR, TORQUES))


def test_a_custom_learner_keeps_its_memory_and_may_draw_numbers_that_it_does_not_use():
    def choose(situation, key):
        jax.random.normal(key)
        return situation.memory["count"] + situation.memory["last"][0]

    assert_acts_like_predict(custom(choose))


@pytest.mark.parametrize(
    ("choose", "cause"),
    [
        (lambda situation, key: jax.random.normal(key), "needs random numbers"),
        (lambda situation, key: jnp.sort(situation.observation)[0], "needs JAX's `sort`"),
        (lambda situation, key: -situation.observation.astype("uint8")[0], "ONNX refuses it"),
    ],
)
def test_what_cannot_be_exported_is_refused_by_name(choose, cause):
    with pytest.raises(rw.RollwrightError, match=cause):
        export(custom(choose), "policy.onnx")
    assert not any(Path().iterdir())


@pytest.mark.parametrize("actions", [TORQUES, CHOICE])
def test_a_wrong_translation_is_caught_and_the_earlier_file_stays(actions, monkeypatch):
    Path("policy.onnx").write_text("earlier")
    monkeypatch.setitem(primitives.RULES, "tanh", primitives.RULES["sin"])
    with pytest.raises(rw.RollwrightError, match="does not act like predict"):
        export(scrambled(rw.PPO("MlpPolicy", Strict(VECTOR, actions), **SMALL)), "policy.onnx")
    assert Path("policy.onnx").read_text() == "earlier"


def test_the_environment_shows_whether_masks_are_needed():
    model = scrambled(rw.PPO("MlpPolicy", FewLegal(), **SMALL))
    assert export(model, "policy.onnx").inputs["action_masks"] == "bool[batch, 1400]"
    model.save("bare.zip")
    with pytest.raises(rw.RollwrightError, match=r"no record of action masks.*--no-masks"):
        export(rw.load("bare.zip"), "policy.onnx")
    with pytest.raises(rw.RollwrightError, match="Masks need discrete actions"):
        export(custom(None), "policy.onnx", masks=True)


def test_the_command_exports_a_run(capsys):
    small = "--steps 64 --n-envs 4 --n-steps 16 --batch-size 32 --n-epochs 2 --eval-episodes 1"
    main(["train", "ppo", "CartPole-v1", "--preset", "none", "--out", "run", *small.split()])
    main(["export", "run"])
    main(["export", "run", "--best", "--masks"])
    assert "in  observation   float32[batch, 4]" in capsys.readouterr().out
    observations = np.random.default_rng(0).normal(size=(50, 4))
    for name, inputs in {"model": 1, "best": 2}.items():
        session = open_session(Path(f"run/{name}.onnx").read_bytes())
        assert len(session.get_inputs()) == inputs
        found = run(session, {"observation": observations, "action_masks": np.ones((50, 2))})
        wanted, _ = rw.load(f"run/{name}.zip").predict(observations, deterministic=True)
        np.testing.assert_array_equal(found["action"], wanted, strict=True)
    with pytest.raises(SystemExit, match="2"):
        main(["export", "run", "--out", "run/model.zip"])
    assert "ends in .onnx" in capsys.readouterr().err
