"""SB3's weights and optimisers' states, under the names and in the layouts of ours.

Only copying and reordering happens here, so the same way serves for an optimiser's moments.
"""

import itertools
import re
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from rollwright.errors import SpaceError, StorageError
from rollwright.interop.sb3.extractors import OwnExtractor
from rollwright.interop.sb3.settings import ON_POLICY, SOFT
from rollwright.interop.sb3.spaces import Parts, key_of
from rollwright.maths.layout import Layout, Leaf
from rollwright.maths.trees import Untrained
from rollwright.networks.convolution import LAYERS
from rollwright.storage.checkpoint import Arrays, Checkpoint
from rollwright.storage.trees import by_name, from_named, laid_out_as, portable, to_named

Layer = tuple[Any, Any]
"""A weight, from inputs to outputs, and a bias."""

_Q_NETWORKS = {"dqn": "q_net", "qrdqn": "quantile_net"}
_RUNNING = {"ra_mean": "running.mean", "ra_var": "running.variance", "steps": "running.steps"}
_ABSENT = -1  # in place of the index of a row that only we have


class Translation:
    """Fills `arrays`, and finds the `shape` of the networks: the `policy_kwargs` that fit them."""

    def __init__(
        self,
        tensors: Arrays,
        observations: Layout,
        theirs: Parts,
        actions: Parts,
        *,
        shared: bool,
        extractor: OwnExtractor | None,
    ) -> None:
        self._tensors, self._unused = tensors, set(tensors)
        self._layout, self._theirs, self._actions = observations, theirs, actions[None]
        self._shared, self._extractor = shared, extractor
        self.arrays: Arrays = {}
        self.shape: dict[str, Any] = {}
        self.policy = "MlpPolicy" if None in theirs else "MultiInputPolicy"

    def of(self, algorithm: str) -> "Translation":
        """Translate everything, and refuse what a standard policy would not have."""
        if algorithm in ON_POLICY:
            self._actor_critic()
        elif algorithm in _Q_NETWORKS:
            self._q_network(_Q_NETWORKS[algorithm], "", "q")
            self._q_network(_Q_NETWORKS[algorithm], "_target", "target")
        elif algorithm == "ars":
            self._search_actor()
        else:
            self._actor_and_critics(is_sac=algorithm in SOFT, has_targets=algorithm != "crossq")
        if self._unused:
            raise StorageError(
                f"SB3's file holds {min(self._unused)}, which no standard policy has."
            )
        return self

    # The kinds of policy

    def _actor_critic(self) -> None:
        features = self._encoder("features_extractor", "encoder")
        if not self._shared:
            self._encoder("vf_features_extractor", "critic_encoder")
        self._ignore("pi_features_extractor.", "vf_features_extractor.")  # other names for those
        if "lstm_actor.weight_ih_l0" in self._tensors:
            features = self._cores(features)
        shared, pi, vf = (
            self._sequence(f"mlp_extractor.{name}_net") for name in ("shared", "policy", "value")
        )
        weight, bias = self._linear("action_net")
        if self._actions.kind == "MultiBinary":  # a Bernoulli's logit, against a logit of 0
            weight, bias = (_gathered(each.T, _as_pairs(len(bias))).T for each in (weight, bias))
        head = "head.mean" if self._actions.kind == "Box" else "head.logits"
        for part, hidden, output, name in (
            ("actor", pi, (weight, bias), head),
            ("critic", vf, self._linear("value_net"), "value_head"),
        ):
            names = _numbered("shared", shared) + _numbered(part, hidden)
            self._chain([*names, name], [*shared, *hidden, output], features)
        if "log_std" in self._tensors:
            self._log_std("log_std", "head.noise", features, is_first=not (shared or pi))
        self.shape["net_arch"] = {"shared": _widths(shared), "pi": _widths(pi), "vf": _widths(vf)}

    def _cores(self, features: Any) -> Any:
        """RecurrentPPO's LSTMs. Returns the indices of their outputs."""
        outputs = np.arange(len(self._tensors["lstm_actor.weight_hh_l0"]) // 4)
        for theirs, ours in (("lstm_actor", "actor_core"), ("lstm_critic", "critic_core")):
            for level in itertools.count():
                if f"{theirs}.weight_ih_l{level}" not in self._tensors:
                    break
                kinds = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
                weight, recurrent, *biases = (self._take(f"{theirs}.{k}_l{level}") for k in kinds)
                layer = weight.T, sum(biases)
                self._chain(
                    [f"{ours}.layers.{level}.input"], [layer], outputs if level else features
                )
                self.arrays[f"{ours}.layers.{level}.weight"] = recurrent.T
        if "critic.weight" in self._tensors:
            self._chain(["critic_core"], [self._linear("critic")], features)
        self.policy = self.policy.replace("Policy", "LstmPolicy")
        return outputs

    def _search_actor(self) -> None:
        features = self._encoder("features_extractor", "actor.encoder")
        layers = self._sequence("action_net") or [self._linear("action_net")]
        self._mlp("actor.layers", layers, features)
        self.shape["net_arch"] = _widths(layers[:-1])

    def _q_network(self, name: str, suffix: str, ours: str) -> None:
        features = self._encoder(f"{name}{suffix}.features_extractor", f"{ours}.encoder")
        layers = self._sequence(f"{name}{suffix}.{name}")
        # QR-DQN's outputs go by quantile and then by action, and ours the other way round.
        order = np.arange(len(layers[-1][1])).reshape(-1, self._actions.width).T.ravel()
        layers[-1] = layers[-1][0][:, order], layers[-1][1][order]
        names = _numbered(f"{ours}.body", layers[:-2]) + _numbered(f"{ours}.stream", layers[-2:])
        self._chain(names, layers, features)
        self.shape["net_arch"] = _widths(layers[:-1])

    def _actor_and_critics(self, *, is_sac: bool, has_targets: bool) -> None:
        self.shape["net_arch"] = {}
        features = self._actor("actor", "actor", "actor", is_sac=is_sac)
        if not is_sac:
            self._actor("actor_target", "actor_target", "target_actor", is_sac=False)
        elif self._shared and has_targets:  # our target critics read a lagging actor's encoder
            self._actor("critic_target", "actor", "target_actor", is_sac=True)
        inputs = np.concatenate([features, features.max() + 1 + np.arange(self._actions.width)])
        for theirs, ours in (("critic", "critics"), ("critic_target", "target_critics"))[
            : 1 + has_targets
        ]:
            if self._shared:
                self._ignore(f"{theirs}.features_extractor.")
            else:
                self._encoder(f"{theirs}.features_extractor", f"{ours}.encoder")
            for index in itertools.count():
                if not (layers := self._sequence(f"{theirs}.qf{index}")):
                    break
                self._mlp(f"{ours}.heads.{index}", layers, inputs)
                self._batch_norms(f"{theirs}.qf{index}", f"{ours}.heads.{index}", inputs)
                self.shape["net_arch"]["qf"] = _widths(layers[:-1])
                self.shape["n_critics"] = index + 1
        self._ignore("ent_coef_tensor")  # a fixed temperature is among the settings too
        if "log_ent_coef" in self._tensors:
            self.arrays["log_ent_coef"] = self._take("log_ent_coef").reshape(())

    def _actor(self, encoder: str, theirs: str, ours: str, *, is_sac: bool) -> Any:
        features = self._encoder(f"{encoder}.features_extractor", f"{ours}.encoder")
        layers = self._sequence(f"{theirs}.latent_pi") + (
            self._sequence(f"{theirs}.mu") or [self._linear(f"{theirs}.mu")]
        )
        if f"{theirs}.log_std" in self._tensors:
            self._log_std(f"{theirs}.log_std", f"{ours}.noise", features, is_first=len(layers) == 1)
        elif is_sac:  # one layer gives both the mean and the deviation
            pairs = zip(layers[-1], self._linear(f"{theirs}.log_std"), strict=True)
            layers[-1] = tuple(np.concatenate(pair, -1) for pair in pairs)  # type: ignore[assignment]
        self._mlp(f"{ours}.layers", layers, features)
        self._batch_norms(f"{theirs}.latent_pi", f"{ours}.layers", features)
        self.shape["net_arch"]["pi"] = _widths(layers[:-1])
        return features

    # Encoders

    def _encoder(self, theirs: str, ours: str) -> Any:
        """For each of our features, the index of SB3's."""
        if self._extractor is not None:
            arrays = self._extractor.arrays(self._tensors, f"{theirs}.")
            self.arrays |= {f"{ours}.{path}": array for path, array in arrays.items()}
            self._ignore(f"{theirs}.")
            return np.arange(self._extractor.size)
        orders = {}
        for index, leaf in enumerate(self._layout.leaves):
            key = key_of(leaf)
            name, part = theirs if key is None else f"{theirs}.extractors.{key}", self._theirs[key]
            if f"{name}.cnn.0.weight" in self._tensors:
                orders[key] = np.arange(self._cnn(name, f"{ours}.cnns.{index}", leaf))
            elif part.kind == "MultiBinary":  # we encode each bit one-hot
                orders[key] = _as_pairs(part.width)
            elif leaf.is_image and leaf.shape != part.sizes:
                orders[key] = np.arange(part.width).reshape(part.sizes).transpose(1, 2, 0).ravel()
            else:
                orders[key] = np.arange(part.width)
        widths = [orders[key].max() + 1 for key in self._theirs]
        starts = dict(zip(self._theirs, np.cumsum([0, *widths]), strict=False))
        return np.concatenate(
            [np.where(each == _ABSENT, each, starts[key] + each) for key, each in orders.items()]
        )

    def _cnn(self, theirs: str, ours: str, leaf: Leaf) -> int:
        shape = self._theirs[key_of(leaf)].sizes
        if (leaf.shape == shape) != (leaf.shape[0] < leaf.shape[2]):
            raise SpaceError(f"SB3 took another axis of {leaf.label} for its channels than we do.")
        for index, (channels, kernel, stride) in enumerate(LAYERS):
            weight = self._take(f"{theirs}.cnn.{2 * index}.weight").transpose(2, 3, 1, 0)
            bias = self._take(f"{theirs}.cnn.{2 * index}.bias")
            self._put(f"{ours}.convolutions.{index}.patch", weight.reshape(-1, channels), bias)
            shape = (channels, *((side - kernel) // stride + 1 for side in shape[1:]))
        weight, bias = self._linear(f"{theirs}.linear.0")
        channels_last = weight.reshape(*shape, len(bias)).transpose(1, 2, 0, 3)
        self._put(f"{ours}.output", channels_last.reshape(weight.shape), bias)
        width_name = "cnn_output_dim" if leaf.path else "features_dim"
        self.shape["features_extractor_kwargs"] = {width_name: len(bias)}
        self.policy = self.policy if leaf.path else "CnnPolicy"
        return len(bias)

    # Layers

    def _take(self, name: str) -> Any:
        self._unused.discard(name)
        if not np.isfinite(self._tensors[name]).all():
            raise ValueError(f"{name} is not finite")
        return self._tensors[name]

    def _ignore(self, *prefixes: str) -> None:
        self._unused = {name for name in self._unused if not name.startswith(prefixes)}

    def _linear(self, name: str) -> Layer:
        weight, has_bias = self._take(f"{name}.weight").T, f"{name}.bias" in self._tensors
        is_optional = name.startswith("action_net")  # ARS's may have none
        return weight, self._take(f"{name}.bias") if has_bias or not is_optional else 0 * weight[0]

    def _sequence(self, name: str) -> list[Layer]:
        """The linear layers of an `nn.Sequential`, each of which an activation follows."""
        has_norms = f"{name}.0.ra_mean" in self._tensors  # in CrossQ, one goes before each
        names = (f"{name}.{index}" for index in itertools.count(int(has_norms), 2 + has_norms))
        present = itertools.takewhile(lambda each: f"{each}.weight" in self._tensors, names)
        return list(map(self._linear, present))

    def _batch_norms(self, theirs: str, ours: str, features: Any) -> None:
        for index in itertools.count():
            if f"{theirs}.{3 * index}.ra_mean" not in self._tensors:
                return
            for name, own in {"scale": "scale", "bias": "bias", **_RUNNING}.items():
                array = self._take(f"{theirs}.{3 * index}.{name}")
                array = array if index or not array.ndim else _gathered(array, features)
                self.arrays[f"{ours}.hidden.batch_norms.{index}.{own}"] = array

    def _mlp(self, ours: str, layers: list[Layer], features: Any) -> None:
        self._chain([*_numbered(f"{ours}.hidden", layers[:-1]), f"{ours}.output"], layers, features)

    def _chain(self, names: list[str], layers: list[Layer], features: Any) -> None:
        """Layers in a row. Their sizes must agree, so that no network outgrows the file."""
        inputs = features.max() + 1
        for index, (name, (weight, bias)) in enumerate(zip(names, layers, strict=True)):
            if weight.shape != (inputs, len(bias)) or not weight.size:
                raise ValueError(f"a layer of shape {weight.T.shape} follows {inputs} features")
            self._put(name, weight if index else _gathered(weight, features), bias)
            inputs = len(bias)

    def _log_std(self, theirs: str, ours: str, features: Any, *, is_first: bool) -> None:
        """gSDE's has a row for each input of the policy's last layer."""
        array = self._take(theirs)
        reads_features = is_first and array.ndim == 2
        self.arrays[f"{ours}.log_std"] = _gathered(array, features) if reads_features else array

    def _put(self, name: str, weight: Any, bias: Any) -> None:
        self.arrays |= {f"{name}.weight": weight, f"{name}.bias": bias}


def _as_pairs(bits: int) -> Any:
    return np.stack([np.full(bits, _ABSENT), np.arange(bits)], -1).ravel()


def _gathered(array: Any, rows: Any) -> Any:
    """These rows of an array, with zeros for the absent ones."""
    return np.concatenate([array, np.zeros_like(array[:1])])[rows]


def _numbered(name: str, layers: list[Layer]) -> list[str]:
    return [f"{name}.layers.{index}" for index in range(len(layers))]


def _widths(layers: list[Layer]) -> list[int]:
    return [len(bias) for _, bias in layers]


_MOMENTS = {"exp_avg": "mu", "exp_avg_sq": "nu", "square_avg": "nu", "momentum_buffer": "trace"}
_FIELD = re.compile(r"(?:optimizers\.)?(?:(?P<owner>\w+)\.)?(?P<field>count|mu|nu|trace)")


def restored(
    state: Any,
    networks: Any,
    saved: Checkpoint,
    translate: Callable[..., Arrays],
    extractor: OwnExtractor | None,
) -> Any:
    """A learner's state with the saved moments. `translate` is the way that the weights took."""
    algorithm, weights = saved.manifest["algorithm"], saved.parts["weights"]
    q_net = _Q_NETWORKS.get(algorithm)
    whole = ("policy.optimizer", f"{q_net}.", "q.") if q_net else ("policy.optimizer", "", "")
    if algorithm == "trpo":
        _, networks = networks.halves()
    owners = {  # SB3's optimiser, and how the names of its parameters start there and here
        None: whole,
        "optimizer": whole,
        "actor": ("actor.optimizer", "actor.", "actor."),
        "critics": ("critic.optimizer", "critic.", "critics."),
        "temperature": ("ent_coef_optimizer", "log_ent_coef", "log_ent_coef"),
    }
    optimized = [name for name in weights if extractor is None or extractor.is_optimized(name)]
    optimized = [name for name in optimized if name.rpartition(".")[2] not in _RUNNING]
    trained = by_name(jax.tree.map(_if_trained, networks, is_leaf=_is_untrained))
    template = portable(state)
    arrays = to_named(template)
    for name in arrays:
        if (found := _FIELD.fullmatch(name)) is None:
            continue
        member, theirs, ours = owners[found["owner"]]
        if not (kept := saved.parts.get(member)):
            continue
        if found["field"] == "count":
            steps = max(count for key, count in kept.items() if key.endswith(".step"))
            arrays[name] = np.array(np.clip(int(steps), 0, 2**31 - 1))
            continue
        names = _parameters(optimized, theirs, len(saved.manifest["optimizers"][member]["params"]))
        moments = translate(_by_weight(kept, found["field"], names, weights))
        pieces = (moments[each].ravel() for each in trained if each.startswith(ours))
        arrays[name] = np.concatenate(list(pieces))
    return laid_out_as(state, from_named(template, arrays))


def _is_untrained(node: Any) -> bool:
    return isinstance(node, Untrained)


def _if_trained(node: Any) -> Any:
    return None if _is_untrained(node) else node


def _parameters(weights: list[str], prefix: str, count: int) -> list[str]:
    """The names of an optimiser's parameters, which it only numbers.

    They are in the order of the weights, less those of an encoder that is another's.
    """
    names = [name for name in weights if name.startswith(prefix)]
    for alias in ("pi_features_extractor.", "vf_features_extractor.", "critic.features_extractor."):
        if len(names) > count:
            names = [name for name in names if not name.startswith(alias)]
    return names


def _by_weight(kept: Arrays, field: str, names: list[str], weights: Arrays) -> Arrays:
    """One moment of every weight. It is zero for those that have had no gradient."""
    moments = {name: np.zeros_like(weight) for name, weight in weights.items()}
    for key, array in kept.items():
        index, _, kind = key.partition(".")
        if _MOMENTS.get(kind) == field:
            name = names[int(index)]
            if ".bias_hh_" not in name:  # it has the gradient of the bias that it is added to
                moments[name] = array.reshape(weights[name].shape)
    return moments
