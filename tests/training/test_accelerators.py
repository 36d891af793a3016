"""The programs that an accelerator gets: run on the CPU, and lowered for CUDA and TPU."""

import os
import re

import gymnasium
import jax
import numpy as np
import pytest

import rollwright as rw
from rollwright.compilation import devices, programs
from rollwright.envs.suites import dm_control
from rollwright.experiments.sweeps import processes
from tests.instruments import small, small_ppo
from tests.regimes.teams import LINEAR, TINY, Shifts


def as_for_an_accelerator(monkeypatch):
    monkeypatch.setattr(devices, "on_accelerator", lambda: True)
    monkeypatch.setattr(devices, "has_accelerator", lambda: True)


def latest_loop():
    return next(p for p in reversed(programs._kept.values()) if p.run.__name__.endswith("advance"))


def lowered(program, platform):
    traced = program.run.trace(*program.jaxpr.in_avals)
    return traced.lower(lowering_platforms=(platform,)).as_text()


def scans_of(jaxpr, length):
    for step in jaxpr.eqns:
        if step.primitive.name == "scan" and step.params["length"] == length:
            yield str(step)
        for inner in jax.extend.core.jaxprs_in_params(step.params):
            yield from scans_of(inner, length)


def assert_close_parameters(model, usual):
    for name, array in usual.get_parameters().items():
        np.testing.assert_allclose(model.get_parameters()[name], array, atol=1e-5)


def assert_no_branch_in_the_scan(length, holding):
    scan = next(scans_of(latest_loop().jaxpr.jaxpr, length))
    assert holding in scan
    assert "while[" not in scan
    assert scan.count("cond[") == scan.count("branches_platforms")


def test_a_rollout_has_no_branch_and_gives_the_cpus_result(monkeypatch):
    usual = small_ppo().learn(256)
    as_for_an_accelerator(monkeypatch)
    model = small_ppo().learn(256, rw.callbacks.StopAtStep(72)).resume()
    assert list(model.ep_info_buffer) == list(usual.ep_info_buffer)
    assert_close_parameters(model, usual)
    assert_no_branch_in_the_scan(length=16, holding="cos")


def test_a_fault_within_such_a_rollout_stops_at_its_step(monkeypatch):
    class Failing(rw.envs.CartPole):
        def advance(self, state, action, key):
            outcome = super().advance(state, action, key)
            return outcome._replace(reward=1 / (1 - outcome.terminated))

    def steps_taken():
        with pytest.raises(rw.RollwrightError, match="reward"):
            (model := small_ppo(Failing(), n_envs=4)).learn(640)
        return model.num_timesteps

    usual = steps_taken()
    as_for_an_accelerator(monkeypatch)
    assert steps_taken() == usual > 0


def test_a_rounds_gradient_steps_have_no_branch_and_give_the_cpus_result(monkeypatch):
    def trained():
        model = small("SAC", "Pendulum-v1", train_freq=4, gradient_steps=7).learn(40)
        model.train(13)  # which ends within a block
        return model

    usual = trained()
    as_for_an_accelerator(monkeypatch)
    model = trained()
    assert model._engine.run.n_updates == 5 * 7 + 13
    assert_close_parameters(model, usual)
    assert_no_branch_in_the_scan(length=7, holding="dot_general")


AGENTS = {
    "ppo": small_ppo,
    "sac": lambda: small("SAC", "Pendulum-v1", replay="prioritized"),
    "mappo": lambda: rw.MAPPO("MlpGruPolicy", Shifts, **TINY, **LINEAR),
    "pixels": lambda: small("Rainbow", "rollwright/Catch-v0", policy="CnnPolicy"),
    "tqc": lambda: small("TQC", "Pendulum-v1"),
    "trpo": lambda: rw.TRPO("MlpPolicy", "Pendulum-v1", n_steps=32, batch_size=32),
}


@pytest.mark.parametrize(
    "name", ["ppo", "sac", *(pytest.param(n, marks=pytest.mark.long) for n in [*AGENTS][2:])]
)
def test_training_lowers_in_full_precision_without_our_kernels(name, monkeypatch):
    as_for_an_accelerator(monkeypatch)
    AGENTS[name]().learn(32)
    for platform in ("cuda", "tpu"):
        text = lowered(latest_loop(), platform)
        products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", text)
        assert products
        assert all("HIGHEST" in each for each in products)
        assert not re.search(r"custom_call @(rw_|\w*python)", text)


def test_the_users_own_choices_of_arithmetic_stand(monkeypatch):
    as_for_an_accelerator(monkeypatch)
    assert devices.repeatable() == {"xla_gpu_deterministic_ops": True}
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_deterministic_ops=false")
    assert devices.repeatable() == {}
    with jax.default_matmul_precision("tensorfloat32"), devices.full_precision():
        assert jax.config.values["jax_default_matmul_precision"] == "tensorfloat32"


@pytest.mark.parametrize(("found", "workers"), [("gpu 2", 2), ("tpu 8", 1), (None, 16)])
def test_there_is_a_worker_for_each_gpu_and_one_for_all_tpus(found, workers, monkeypatch):
    monkeypatch.setattr(processes, "usable_cores", lambda: range(16))
    monkeypatch.setattr(processes, "_PLUGINS", ["jax"])
    if found is not None:
        monkeypatch.setattr(processes, "_ASK", f"print({found!r})")
    assert processes.usual_workers(["auto"]) == workers
    assert processes.usual_workers(["cpu"]) == 16


def test_the_workers_of_environments_take_no_accelerator(monkeypatch):
    def make():
        env = gymnasium.make("CartPole-v1").unwrapped
        env.platforms = os.environ["JAX_PLATFORMS"]
        return env

    monkeypatch.setenv("JAX_PLATFORMS", "cuda")
    envs = rw.make_vec_env(make, backend="subprocess")
    assert envs.get_attr("platforms") == ["cpu"]
    envs.close()


@pytest.mark.parametrize(("gpus", "renderer"), [([__file__], "egl"), ([], "osmesa")])
def test_a_gpu_renders_if_there_is_one(gpus, renderer, monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(dm_control.sys, "platform", "linux")
    monkeypatch.setattr(dm_control.ctypes.util, "find_library", str)
    monkeypatch.setattr(dm_control, "_GPUS", gpus)
    dm_control.choose_renderer()
    assert os.environ["MUJOCO_GL"] == renderer
