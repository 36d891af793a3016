"""The settings of skill discovery."""

from typing import Any

from rollwright.errors import SettingError
from rollwright.settings import checks
from rollwright.settings.declaration import Expected, Settings, setting

LEAST_FRAMES = 10_000


def _counts(value: Any) -> tuple[int, ...]:
    try:
        return tuple(map(checks.count(), value if isinstance(value, list | tuple) else [value]))
    except Expected:
        raise Expected("a count, or a list of them") from None


def _some_counts(value: Any) -> tuple[int, ...]:
    if not (counts := _counts(value)):
        raise Expected("at least one count")
    return counts


_learner = checks.learner("auto", "cmaes")


class EvolutionSettings(Settings):
    """CMA-ES."""

    net_arch: tuple[int, ...] = setting((), _counts, "hidden widths; none is a linear policy")
    population: int = setting(10, checks.count(2), "candidates in a generation")
    sigma: float = setting(1.0, checks.number(0, above=True), "the first step size")
    rollout_frames: tuple[int, ...] = setting(
        (100, 200, 300), _some_counts, "that a candidate plays, each for an equal part of training"
    )
    retests: int = setting(1, checks.count(), "runs that a candidate's fitness is the mean of")
    retest_every: int | None = setting(
        None, checks.optional(checks.count()), "generations after which there is one run more"
    )
    episodes_after: float | None = setting(
        None, checks.optional(checks.number(0, 1)), "the share of training before whole episodes"
    )
    seed: int = setting(0, checks.count(0), "of the candidates and the environments")


class Lesson(Settings):
    """How one level is learned."""

    learner: Any = setting("auto", _learner, "an algorithm's name, your own learner, or cmaes")
    learner_kwargs: dict[str, Any] = setting(None, checks.keywords, "its settings")
    encoder: str = setting("mlp", checks.choice("encoder", ("mlp", "attention")), "of features")
    hold: bool | None = setting(
        None, checks.optional(checks.flag), "an option below runs until its reward"
    )
    rollout_frames: tuple[int, ...] = setting(
        (), _counts, "cut episodes at these lengths, each for an equal part of training"
    )

    def validate(self) -> None:
        if self.learner == "cmaes" and self.encoder != "mlp":
            raise SettingError("CMA-ES has its own small network, so it takes no encoder.")


class ChainSettings(Settings):
    """Skill discovery."""

    max_frames: int = setting(150_000, checks.count(LEAST_FRAMES), "of the game, in all stages")
    seed: int = setting(0, checks.count(0), "of every stage")
    significance: float = setting(
        1e-3, checks.number(0, 1, above=True), "the level at which an edge is proposed"
    )
    options: Lesson = setting(None, Lesson.coerce, "how each edge's options are learned")
    task: Lesson = setting(None, Lesson.coerce, "how the task policy is learned")
    env_kwargs: dict[str, Any] = setting(None, checks.keywords, "for an id or a factory")
    verbose: int = setting(0, checks.count(0), "1 prints a line for each stage")
