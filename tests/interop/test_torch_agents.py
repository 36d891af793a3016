"""PyTorch features extractors in agents, in our checkpoints, and in SB3's zips."""

import json
import subprocess
import sys
import zipfile

import gymnasium
import jax
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from stable_baselines3.common import preprocessing as sb3_preprocessing
from stable_baselines3.common import torch_layers
from torch import nn

import rollwright as rw
from rollwright.errors import SettingError, StorageError
from rollwright.interop.torch import extractors, preprocessing, stand_ins
from rollwright.networks.encoders import StandardEncoder
from rollwright.storage import checkpoint
from tests.interop.extractors import MIXED, Plain, Regularized, box, image

PENDULUM = np.float32([[0.6, 0.8, -1], [1, 0, 2]])


def using(kind, **keywords):
    return {
        "features_extractor_class": kind,
        "features_extractor_kwargs": keywords,
        "net_arch": [4],
    }


def ppo(policy_kwargs, env="Pendulum-v1", policy="MlpPolicy", seed=0):
    return rw.PPO(policy, env, n_steps=8, batch_size=8, policy_kwargs=policy_kwargs, seed=seed)


def actions(model, observations=PENDULUM):
    return model.predict(observations, deterministic=True)[0]


def test_each_copy_has_weights_of_its_own_from_the_agents_seed_alone():
    options, name = {**using(Plain), "share_features_extractor": False}, "weights.net.0.weight"
    state = torch.random.get_rng_state()
    first, again, other = (ppo(options, seed=seed).get_parameters() for seed in (0, 0, 1))
    assert torch.equal(state, torch.random.get_rng_state())
    weight = first[f"networks.encoder.{name}"]
    np.testing.assert_array_equal(weight, again[f"networks.encoder.{name}"])
    assert (weight != other[f"networks.encoder.{name}"]).all()
    assert (weight != first[f"networks.critic_encoder.{name}"]).all()
    np.testing.assert_allclose(weight @ weight.T, 2 * np.eye(3), atol=1e-5)
    plain = ppo({**options, "ortho_init": False}).get_parameters()
    assert plain["networks.encoder.weights.net.0.bias"].all()


def test_an_edit_to_the_class_takes_effect_in_the_next_agent(monkeypatch):
    before = ppo(using(Plain))
    actions(before)
    monkeypatch.setattr(Plain, "forward", lambda self, x: 0 * self.net(x))
    assert not actions(ppo(using(Plain))).any()
    assert actions(before).all()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    path = tmp_path_factory.mktemp("torch") / "ppo.zip"
    model = ppo(using(Plain, activation=nn.Tanh))
    before = model.get_parameters()
    model.learn(8).save(path)
    return model, before, path


def test_a_checkpoint_trains_on_exactly_with_no_class_and_exports(trained):
    model, before, path = trained
    assert all((model.get_parameters()[n] != a).any() for n, a in before.items() if "weights" in n)
    rw.load(path).save("again.zip")
    loaded = rw.load("again.zip", policy_kwargs={"features_extractor_class": None})
    rw.export(loaded, "policy.onnx")  # which compares it with `predict`
    np.testing.assert_array_equal(actions(loaded), actions(model))
    given = rw.load("again.zip", policy_kwargs=using(Plain, activation=nn.Tanh))
    for each in (loaded, given):
        each.learn(8, reset_num_timesteps=False)
    np.testing.assert_equal(loaded.get_parameters(), given.get_parameters())
    with pytest.raises(SettingError, match="Pass that class too"):
        rw.load(path, policy_kwargs={"features_extractor_kwargs": {"features_dim": 3}})


def test_opening_a_checkpoint_and_naming_a_standard_extractor_import_no_pytorch(trained):
    program = f"""
import sys, rollwright as rw
from rollwright.interop.torch import preprocessing, stand_ins
rw.load({str(trained[2])!r})
flat = dict(features_extractor_class=stand_ins.FlattenExtractor)
rw.PPO("CnnPolicy", "CartPole-v1", policy_kwargs=flat)
assert "torch" not in sys.modules"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    ("node", "cause"),
    [
        (["__import__", [0], ["os"]], "no such operation"),
        (["relu", [999], []], "does not come before"),
        (["broadcast_to", [0], [[2**40, {"times": 1}, 3]]], "too large"),
        (["arange", [], [2**31 - 1]], "too large"),
        (["weight", [], ["absent"]], "lacks"),
        (["observation", [], [7]], "fails"),
        (["sum", [0], [[0, 1], False]], "gives the shape"),
        (["reshape", [0], [[[1]]]], "graph"),
    ],
)
def test_a_damaged_graph_is_refused(trained, node, cause):
    with zipfile.ZipFile(trained[2]) as source, zipfile.ZipFile("bad.zip", "w") as target:
        manifest = json.loads(source.read("manifest.json"))
        manifest["extractor"]["graph"].append(node)
        for name in source.namelist():
            target.writestr(name, json.dumps(manifest) if ".json" in name else source.read(name))
    with pytest.raises(StorageError, match=cause):
        rw.load("bad.zip")


def test_a_replay_learner_moves_the_statistics_but_no_frozen_weight():
    options = {"buffer_size": 32, "batch_size": 8, "learning_starts": 8, "seed": 0}
    model = rw.DQN(
        "MlpPolicy", "CartPole-v1", policy_kwargs=using(Regularized, dropout=0.1), **options
    )
    before, after = model.get_parameters(), model.learn(16).get_parameters()
    moved = {n.split(".")[3] for n in after if ".q.encoder" in n and (after[n] != before[n]).any()}
    assert moved == {"weights", "norms"}
    with pytest.raises(SettingError, match="OffPAC cannot train a Dropout layer"):
        rw.OffPAC("MlpPolicy", "CartPole-v1", policy_kwargs=using(Regularized, dropout=0.1))


class Dropping(nn.Sequential):
    def __init__(self, space, rate):
        super().__init__(nn.BatchNorm1d(3), nn.Dropout(rate))


@pytest.mark.parametrize(("name", "passes"), [("A2C", 1), ("PPO", 1), ("PPO", 2)])
def test_an_on_policy_update_is_in_training_mode_as_in_sb3(name, passes):
    reported = []

    def spy(networks, batch):
        jax.debug.callback(reported.append, networks.encoder(batch.observation) == 0)
        return 0.0, {}

    settings = {"n_epochs": passes, "batch_size": 8, "extra_loss": spy} if name == "PPO" else {}
    options = using(Dropping, rate=0.5)
    model = getattr(rw, name)(
        "MlpPolicy", "Pendulum-v1", n_steps=8, policy_kwargs=options, **settings
    )
    mean = model.learn(8).get_parameters()["networks.encoder.norms.0.running.mean"]
    seen = model.last_rollout().observation.mean((0, 1))
    np.testing.assert_allclose(mean, (1 - 0.9**passes) * seen, atol=1e-6)
    assert len({mask.tobytes() for mask in map(np.asarray, reported)}) == passes * (name == "PPO")
    assert all(0 < np.mean(mask) < 1 for mask in reported)


# SB3's own classes, and ours in their place


@pytest.mark.parametrize(
    "kind", [torch_layers.NatureCNN, stand_ins.NatureCNN, extractors.NatureCNN]
)
def test_a_standard_extractor_is_our_own_encoder(kind):
    options = {"features_extractor_class": kind, "features_extractor_kwargs": {"features_dim": 4}}
    ppo(options, "rollwright/Catch-v0").save("model.zip")
    networks = rw.load("model.zip").networks
    assert isinstance(networks.encoder, StandardEncoder)
    assert (networks.encoder.cnns[0].size, networks.actor.layers) == (4, ())


def test_our_pytorch_classes_and_helpers_are_like_sb3s():
    class Mine(stand_ins.CombinedExtractor):
        pass

    space = gymnasium.spaces.Dict(camera=image(1, 36, 44), vector=box(2, 2))
    ours, theirs = Mine(space, 4), torch_layers.CombinedExtractor(space, 4)
    ours.load_state_dict(theirs.state_dict())
    batch = {key: torch.rand(2, *part.shape) for key, part in space.items()}
    assert torch.equal(ours(batch), theirs(batch))
    assert ours.features_dim == theirs.features_dim
    assert isinstance(ours, stand_ins.CombinedExtractor)
    for sizes in [(3, 2, [4, 5]), (3, -1, [4]), (3, 2, [])]:
        arguments = (*sizes, nn.ELU, True, False, [nn.BatchNorm1d], [nn.LayerNorm])
        assert str(extractors.create_mlp(*arguments)) == str(torch_layers.create_mlp(*arguments))
    for part in [*MIXED.values(), box(5, 5, 2), image(5, 5, 2)]:
        ours, theirs = (
            [each.get_flattened_obs_dim(part)]
            + [each.is_image_space(part, i % 2, i // 2) for i in range(4)]
            for each in (preprocessing, sb3_preprocessing)
        )
        assert ours == theirs


# SB3's zips


@pytest.mark.parametrize(
    ("name", "shared", "part", "optimizer"),
    [
        ("PPO", False, "vf_features_extractor", "optimizer"),
        ("DQN", None, "q_net.features_extractor", "optimizer"),
        ("SAC", True, "actor.features_extractor", "actor.optimizer"),
        ("TD3", False, "critic.features_extractor", "critic.optimizer"),
    ],
)
def test_sb3s_zip_opens_with_its_class(name, shared, part, optimizer):
    env = "CartPole-v1" if name == "DQN" else "Pendulum-v1"
    options = using(Regularized, dropout=0.1)
    options |= {} if shared is None else {"share_features_extractor": shared}
    sizes = {"n_steps": 8} if name == "PPO" else {"learning_starts": 8, "buffer_size": 32}
    theirs = getattr(sb3, name)("MlpPolicy", env, batch_size=8, policy_kwargs=options, **sizes)
    theirs.learn(16).save("theirs.zip")

    with pytest.raises(SettingError, match=r"features_extractor_class=Regularized\)"):
        rw.load("theirs.zip", normalize=False)
    with pytest.raises(SettingError, match="does not fit"):
        rw.load("theirs.zip", normalize=False, policy_kwargs=using(Plain))
    given = {"features_extractor_class": Regularized}
    form = {"custom_objects": {"policy_kwargs": given}} if shared else {"policy_kwargs": given}
    rw.load("theirs.zip", normalize=False, **form).save("ours.zip")
    model = rw.load("ours.zip")
    seen = np.float32(np.random.default_rng(0).normal(size=(8, *theirs.observation_space.shape)))
    np.testing.assert_allclose(actions(model, seen), actions(theirs, seen), atol=1e-5)

    layer, owner = theirs.policy.get_submodule(part).layer, optimizer.rpartition(".")[0]
    wanted = theirs.policy.get_submodule(owner).optimizer.state[layer.weight]["exp_avg"]
    arrays = checkpoint.read("ours.zip").parts["learner"]
    moments = np.concatenate([array for key, array in arrays.items() if key.endswith(".mu")])
    assert wanted.any()
    assert wanted.numpy().T.tobytes() in moments.tobytes()
