"""What a worker process does: finish the run folders that it is given, as `resume` would."""

import contextlib
import copy
import dataclasses
import functools
import json
import os
import queue
import sys
import tempfile
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax

from rollwright.agents.agent import Agent
from rollwright.compilation.devices import default_device, devices_named
from rollwright.errors import RollwrightError
from rollwright.experiments import runs, trained
from rollwright.experiments.config import Config
from rollwright.experiments.run_folder import RunFolder, claimed
from rollwright.experiments.sweeps import shipping
from rollwright.experiments.sweeps.processes import Batch, Kind, Message, Traits
from rollwright.experiments.sweeps.variants import score_key
from rollwright.logging.logger import Sink
from rollwright.storage.atomic import WriteError
from rollwright.training.concurrency import DeferredSignals
from rollwright.training.executors import Executor, run_together

_WIDTH_IN_TURN, _WIDTH_AT_ONCE = 8, 64
_LARGEST_MAPPED = 2**24  # bytes of a run's arrays, which are copied at each call


def serve(root: str) -> None:
    """Take orders until the input ends."""
    warnings.showwarning = lambda text, *details, **more: print(f"warning: {text}", file=sys.stderr)
    with tempfile.TemporaryDirectory(prefix="rollwright-") as scratch:
        _Worker(Path(root), Path(scratch)).serve()


class _Worker:
    def __init__(self, root: Path, scratch: Path) -> None:
        self._root, self._scratch = root, scratch
        self._orders: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._halted: set[str] = set()
        self._leaving, self._signals = False, DeferredSignals()
        self._output = os.fdopen(os.dup(1), "wb", buffering=0)
        os.dup2(2, 1)  # whatever an environment prints is no message
        sys.stdout = sys.stderr  # which escapes the letters that its encoding lacks
        threading.Thread(target=self._listen, args=[os.dup(0)], daemon=True).start()

    def _listen(self, descriptor: int) -> None:
        with os.fdopen(descriptor, "rb") as lines:
            for message in (Message(*json.loads(line)) for line in lines if line.endswith(b"\n")):
                if message.kind == Kind.HALT:
                    self._halted.add(message.run)
                else:
                    self._orders.put(message)
        self._leaving = True
        self._orders.put(Message(Kind.LEAVE))

    def _say(self, kind: Kind, run: str = "", value: Any = None) -> None:
        with contextlib.suppress(OSError):  # nobody listens, and the input has ended too
            self._output.write(json.dumps(Message(kind, run, value)).encode() + b"\n")

    def serve(self) -> None:
        while not self._leaving:
            self._say(Kind.READY)
            order = self._orders.get()
            if order.kind == Kind.TRY:
                self._try(order.value)
            elif order.kind == Kind.TRAIN:
                self._train(Batch(*order.value))

    def _try(self, parcel: str) -> None:
        try:
            (config,) = shipping.unpack(parcel, self._scratch)
            with contextlib.closing(runs.build(config)) as model:
                traits = _traits(model)
        except Exception as error:  # noqa: BLE001 - reported
            self._say(Kind.REFUSED, value=_described(error))
        else:
            self._say(Kind.TRIED, value=traits)

    def _train(self, batch: Batch) -> None:
        try:
            configs = shipping.unpack(batch.parcel, self._scratch)
            device = _device_for(batch, configs[0])
        except Exception as error:  # noqa: BLE001 - reported
            for name in batch.runs:
                self._say(Kind.FAILED, name, _described(error))
            return
        jobs = [
            functools.partial(self._finish, name, config, device)
            for name, config in zip(batch.runs, configs, strict=True)
        ]
        if len(jobs) == 1:
            jobs[0](Executor())
            return
        with self._signals, jax.default_device(device):  # only the main thread hears signals
            width = len(jobs) if batch.vectorised else batch.width
            run_together(jobs, width, vectorised=batch.vectorised)
        self._signals.deliver("")

    def _finish(self, name: str, config: Config, device: Any, executor: Executor) -> None:
        folder = RunFolder(self._root / name)
        try:
            # It waits, since a killed sweep's worker may still be saving.
            with claimed(folder.path, wait=True), jax.default_device(device):
                if not folder.model.exists():
                    self._go_on(name, folder, _with_own_callbacks(config), executor)
        except runs.Halted:
            self._say(Kind.HALTED, name)
        except WriteError as error:
            self._say(Kind.BLOCKED, name, str(error))
        except Exception as error:  # noqa: BLE001 - one run's failure is not the others'
            self._say(Kind.FAILED, name, _described(error))
        else:
            self._say(Kind.FINISHED, name)

    def _go_on(self, name: str, folder: RunFolder, config: Config, executor: Executor) -> None:
        saved = trained.newest_checkpoint(folder, config)
        model = saved or runs.build(config, folder)
        model.use_executor(executor)

        def should_halt() -> bool:
            return bool(self._leaving or self._signals.received or name in self._halted)

        reporter = _Reporter(score_key(config), lambda kind, value: self._say(kind, name, value))
        training = runs.Training(folder, config, model, reporter, should_halt)
        if saved is None:
            training.start()
        else:
            training.resume()


class _Reporter(Sink):
    """Takes the place of the progress bar."""

    def __init__(self, key: str, say: Callable[[Kind, Any], None]) -> None:
        self._key, self._say = key, say
        self._phase, self._said_at = "", -1.0

    def write(self, step: int, values: Mapping[str, Any]) -> None:
        if self._key in values:
            self._say(Kind.EVALUATED, (step, values[self._key]))

    def in_phase(self, name: str) -> None:
        self._phase = name

    def tick(self, step: int, total: int) -> None:
        if time.monotonic() - self._said_at > 0.2:
            self._say(Kind.PROGRESS, 0 if self._phase else step)
            self._said_at = time.monotonic()


def _device_for(batch: Batch, config: Config) -> Any:
    """The user's default device, if there is one. Otherwise each worker has one of its own."""
    chosen = jax.config.values["jax_default_device"]
    if isinstance(chosen, jax.Device):
        return chosen
    devices, share = devices_named(config.settings["device"]), config.settings["n_devices"]
    if devices == [default_device()]:
        return chosen
    return devices[share * (batch.device % max(len(devices) // share, 1))]


def _with_own_callbacks(config: Config) -> Config:
    """The runs of a batch share their code, but a callback that is an instance has a state."""
    return dataclasses.replace(
        config, run=config.run.replace(callback=copy.deepcopy(config.run.callback))
    )


def _traits(model: Agent) -> Traits:
    accelerators = 0 if model.device.platform == "cpu" else jax.local_device_count()
    path = trained.code_path(model)
    is_mappable = model.backend == "compiled" and model.n_devices == 1
    if not is_mappable or model.memory_needed() > _LARGEST_MAPPED:
        return Traits(1, accelerators, False, path)
    if accelerators and not model.has_replay:
        return Traits(_WIDTH_AT_ONCE, accelerators, True, path)
    return Traits(_WIDTH_IN_TURN, accelerators, False, path)


def _described(error: Exception) -> tuple[str, str]:
    cause = str(error) if isinstance(error, RollwrightError) else f"{type(error).__name__}: {error}"
    return cause.partition("\n")[0], "".join(traceback.format_exception(error))
