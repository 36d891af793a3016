"""The output formats that `verbose=1` and `tensorboard_log` put in a logger."""

import itertools
import os
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self, TextIO

from rollwright.errors import SettingError
from rollwright.logging import events, media
from rollwright.logging.displays import TensorBoard
from rollwright.logging.key_values import Excluded, KVWriter, SeqWriter
from rollwright.logging.logger import deliver
from rollwright.settings import checks
from rollwright.settings.declaration import checked
from rollwright.storage.atomic import PathLike, append, write_file


def without_media(values: Mapping[str, Any], excluded: Excluded, *kinds: str) -> dict[str, Any]:
    """What a format of text shows of a row, if it goes by these names."""
    return {
        key: media.plain(value)
        for key, value in values.items()
        if not any(kind in (excluded.get(key) or ()) for kind in kinds)
        and not isinstance(media.loggable(value), media.Media)
    }


class HumanOutputFormat(KVWriter, SeqWriter):
    """Writes each row as a table, with its keys grouped by what comes before their slash.

    Args:
        filename_or_file: An open text file, or the path of one to begin anew.
        max_length: Longer keys and values are cut.
    """

    def __init__(self, filename_or_file: PathLike | TextIO, max_length: int = 36) -> None:
        self.max_length: int = checked("max_length", max_length, checks.count(4))
        self._target: Any = filename_or_file
        if isinstance(filename_or_file, str | os.PathLike):
            self._target = Path(filename_or_file)
            write_file(self._target, b"")
        elif filename_or_file is sys.stdout:
            self._target = None  # whatever it is by then: a progress bar replaces it
        elif not hasattr(filename_or_file, "write"):
            raise SettingError(f"Expected a path or an open file, got {filename_or_file!r:.60}.")

    def write(self, key_values: dict[str, Any], key_excluded: Excluded, step: int = 0) -> None:
        shown = without_media(key_values, key_excluded, "stdout", "log")
        if cells := [(self._cut(key), self._cut(text)) for key, text in _cells(shown)]:
            left, right = (max(map(len, column)) for column in zip(*cells, strict=True))
            rule = "-" * (left + right + 7)
            lines = (f"| {key:<{left}} | {text:<{right}} |" for key, text in cells)
            self._print("\n".join([rule, *lines, rule]))

    def write_sequence(self, sequence: list[str]) -> None:
        self._print(" ".join(sequence))

    def _cut(self, text: str) -> str:
        return text if len(text) <= self.max_length else f"{text[: self.max_length - 3]}..."

    def _print(self, text: str) -> None:
        if isinstance(self._target, Path):
            append(self._target, f"{text}\n".encode(errors="backslashreplace"))
        else:
            print(text, file=self._target, flush=True)


def _cells(values: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for group, keys in itertools.groupby(sorted(values), lambda key: key[: key.find("/") + 1]):
        if group:
            yield group, ""
        for key in keys:
            value = values[key]
            text = f"{value:<8.3g}" if isinstance(value, float) else " ".join(str(value).split())
            yield "   " * bool(group) + key.removeprefix(group), text


class TensorBoardOutputFormat(KVWriter):
    """Writes each row to a new file of events in `folder`."""

    def __init__(self, folder: PathLike) -> None:
        self.writer = SummaryWriter(_begun(folder))
        """For writing to the same file directly."""

    @classmethod
    def of(cls, sink: TensorBoard) -> Self:
        """One that writes through a run's sink."""
        self = cls.__new__(cls)
        self.writer = SummaryWriter(sink)
        return self

    def write(self, key_values: dict[str, Any], key_excluded: Excluded, step: int = 0) -> None:
        deliver(self.writer._sink, step, key_values, key_excluded)

    def close(self) -> None:
        self.writer.close()


def _begun(folder: PathLike) -> TensorBoard:
    """A sink outside any run, which holds nothing back."""
    sink = TensorBoard(folder)
    sink.open(None)
    sink.close()
    return sink


class _NoSuchMethodError(SettingError, AttributeError):
    pass


class SummaryWriter:
    """The usual methods of PyTorch's class of this name."""

    def __init__(self, sink: TensorBoard) -> None:
        self._sink, self.log_dir = sink, str(sink._folder)
        self._inner: dict[str, SummaryWriter] = {}

    def add_scalar(
        self,
        tag: str,
        scalar_value: Any,
        global_step: int | None = None,
        walltime: float | None = None,
    ) -> None:
        if not isinstance(number := media.plain(scalar_value), int | float):
            raise SettingError(f"{tag} must be one number, got {scalar_value!r:.60}.")
        self._add(tag, number, global_step, walltime)

    def add_scalars(
        self,
        main_tag: str,
        tag_scalar_dict: Mapping[str, Any],
        global_step: int | None = None,
        walltime: float | None = None,
    ) -> None:
        """TensorBoard draws several lines in one chart only if each is a run of its own."""
        for tag, value in tag_scalar_dict.items():
            writer = self._within(f"{main_tag.replace('/', '_')}_{tag}")
            writer.add_scalar(main_tag, value, global_step, walltime)

    def add_text(
        self,
        tag: str,
        text_string: str,
        global_step: int | None = None,
        walltime: float | None = None,
    ) -> None:
        self._add(tag, str(text_string), global_step, walltime)

    def add_histogram(
        self,
        tag: str,
        values: Any,
        global_step: int | None = None,
        bins: Any = "tensorflow",
        walltime: float | None = None,
    ) -> None:
        is_usual = isinstance(bins, str) and bins == "tensorflow"
        summary = events.histogram(tag, values, None if is_usual else bins)
        self._sink._add(events.of_summary(global_step or 0, summary, walltime))

    def add_image(
        self,
        tag: str,
        img_tensor: Any,
        global_step: int | None = None,
        walltime: float | None = None,
        dataformats: str = "CHW",
    ) -> None:
        self._add(tag, media.Image(img_tensor, dataformats), global_step, walltime)

    def add_images(
        self,
        tag: str,
        img_tensor: Any,
        global_step: int | None = None,
        walltime: float | None = None,
        dataformats: str = "NCHW",
    ) -> None:
        self.add_image(tag, img_tensor, global_step, walltime, dataformats)

    def add_figure(
        self,
        tag: str,
        figure: Any,
        global_step: int | None = None,
        close: bool = True,
        walltime: float | None = None,
    ) -> None:
        self._add(tag, media.Figure(figure, close), global_step, walltime)

    def add_video(
        self,
        tag: str,
        vid_tensor: Any,
        global_step: int | None = None,
        fps: float = 4,
        walltime: float | None = None,
    ) -> None:
        self._add(tag, media.Video(vid_tensor, fps), global_step, walltime)

    def add_hparams(
        self,
        hparam_dict: Mapping[str, Any],
        metric_dict: Mapping[str, float],
        *,
        run_name: str | None = None,
        global_step: int | None = None,
    ) -> None:
        """As a run of its own, with these values of the metrics."""
        hparam = media.HParam(hparam_dict, metric_dict)
        writer = self._within(run_name or str(time.time()))
        writer._add("hparams", hparam, global_step, None)
        for tag, value in metric_dict.items():
            writer.add_scalar(tag, value, global_step)

    def get_logdir(self) -> str:
        return self.log_dir

    def flush(self) -> None:
        self._sink._flush()

    def close(self) -> None:
        self.flush()

    def __getattr__(self, name: str) -> Any:
        raise _NoSuchMethodError(
            f"This TensorBoard writer has no {name}. For that, open PyTorch's own on the same "
            "folder: torch.utils.tensorboard.SummaryWriter(logger.get_dir())."
        )

    def _add(self, tag: str, value: Any, step: int | None, wall_time: float | None) -> None:
        self._sink._add(events.event(step or 0, {tag: value}, wall_time))

    def _within(self, name: str) -> "SummaryWriter":
        if name not in self._inner:
            self._inner[name] = SummaryWriter(_begun(Path(self.log_dir, name)))
        return self._inner[name]
