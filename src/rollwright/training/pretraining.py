"""A replay learner's phases before its first step: gradient steps on data that it was given."""

import jax
import numpy as np

from rollwright.errors import SettingError
from rollwright.experience.transition import Transition
from rollwright.learners.replaying import Phase
from rollwright.maths.randomness import Stream, clock_at, origins
from rollwright.training.engine import Engine
from rollwright.training.soundness import divergence


def take_in(engine: Engine, demonstrations: object) -> None:
    """Put transitions in the replay and in the normaliser's statistics, leaving none out."""
    assert engine.feed is not None
    buffer, state = engine.feed.buffer, engine.state
    arrived = buffer.fresh()
    arrived.extend(demonstrations, extras=engine.settings.record_info)
    if not len(arrived):
        raise SettingError("demonstrations holds no transitions.")
    if arrived.offered > buffer.capacity:
        raise SettingError(
            f"demonstrations holds {arrived.offered:,} transitions, but buffer_size is "
            f"{buffer.capacity:,}. Raise buffer_size."
        )
    if engine.settings.normalize and not engine.run.n_updates:
        carried = state._replace(returns=np.zeros(1, np.float32))  # type: ignore[arg-type]
        for rows in arrived._shelf.read(arrived._shelf.oldest_first()):
            rollout: Transition = jax.tree.map(lambda array: array[:, None], rows)
            carried = engine.program.absorb(engine.numbers_now(), carried, rollout)
        engine.put(state._replace(policy=carried.policy))
    buffer._shelf = arrived._shelf


def advance(engine: Engine, phase: Phase) -> dict[str, float]:
    """Take the next block of a phase's gradient steps, and return its mean metrics.

    Blocks have a fixed size, so that a run has the same bits wherever it was stopped.
    """
    run, feed = engine.run, engine.feed
    assert feed is not None
    has_images = any(leaf.is_image for leaf in engine.spaces.observation.leaves)
    count = min(10 if has_images else 100, phase.steps - run.pretrained.get(phase.name, 0))
    key_words = origins(engine.seed, Stream.PRETRAIN)[0] + clock_at(run.pretraining_steps)
    engine.state, feed.shelf.contents, learned = engine.training_program.pretrain(
        phase.method, engine.numbers_now(), engine.state, feed.shelf.filled, count, key_words
    )
    scalars = {name: float(value) for name, value in jax.device_get(learned.scalars).items()}
    if not learned.sound:
        if feed.goals is not None:
            feed.goals.check()
        raise divergence(scalars, run.pretraining_steps + int(scalars["n_updates"]))
    run.pretrained[phase.name] = run.pretrained.get(phase.name, 0) + count
    run.n_updates += int(scalars.pop("n_updates"))
    return scalars
