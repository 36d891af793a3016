"""Pictures, histograms, text and hyperparameters, read back by TensorBoard and beside SB3's."""

import io
import sys
import types
from pathlib import Path

import matplotlib.figure
import numpy as np
import PIL.Image
import PIL.ImageSequence
import pytest
import torch
from stable_baselines3.common import logger as sb3
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData
from torch.utils.tensorboard import SummaryWriter

import rollwright as rw
from rollwright.interop.sb3 import logger as ours
from tests.instruments import Recorder, Rows
from tests.probes import Counter

RANDOM = np.random.default_rng(0)
PIXELS = RANDOM.integers(0, 256, (10, 3, 4, 5), np.uint8)
NUMBERS = RANDOM.normal(size=(7, 30))


def summaries(folder):
    """By the folder within this one, the tag and the step."""
    return {
        (str(path.parent.relative_to(folder)), value.tag, event.step): value
        for path in Path(folder).rglob("events.*")
        for event in LegacyEventFileLoader(str(path)).Load()
        for value in event.summary.value
    }


def frames(content):
    picture = PIL.Image.open(io.BytesIO(content))
    return np.array([each.convert("RGB") for each in PIL.ImageSequence.Iterator(picture)])


def assert_same_events(mine, theirs):
    mine, theirs = summaries(mine), summaries(theirs)
    assert mine.keys() == theirs.keys()
    for key, wanted in theirs.items():
        value, kind = mine[key], wanted.WhichOneof("value")
        if kind == "image":
            got, shown = (frames(each.image.encoded_image_string) for each in (value, wanted))
            np.testing.assert_array_equal(got, shown, str(key))
            assert (value.image.height, value.image.width) == shown.shape[1:3]
        elif kind == "histo":
            for name in ("min", "max", "num", "sum", "sum_squares", "bucket", "bucket_limit"):
                assert getattr(value.histo, name) == pytest.approx(getattr(wanted.histo, name))
        elif key[1].startswith("_hparams_"):
            got, shown = (each.metadata.plugin_data for each in (value, wanted))
            assert got.plugin_name == shown.plugin_name
            assert HParamsPluginData.FromString(got.content) == HParamsPluginData.FromString(
                shown.content
            )
        else:
            assert value == wanted


def figure():
    drawn = matplotlib.figure.Figure(figsize=(2, 1))
    drawn.add_subplot().plot([1, 3, 2])
    return drawn


def record_everything(logger, media):
    values = {
        "number": np.float32(0.25),
        "text": "naïve",
        "array": NUMBERS,
        "tensor": torch.tensor(NUMBERS[0], requires_grad=True),
        "picture/grid": media.Image(PIXELS, "NCHW"),
        "picture/floats": media.Image(torch.tensor(NUMBERS[:6].reshape(3, 6, 10)), "CHW"),
        "picture/rendered": media.Image(PIXELS[0].transpose(1, 2, 0), "HWC"),
        "picture/grey": media.Image(PIXELS[0, 0], "WH"),
        "figure": media.Figure(figure(), close=True),
        "hparams": media.HParam({"rate": 3e-4, "n": 2, "name": "PPO", "no": None}, {"number": 0}),
    }
    for key, value in values.items():
        logger.record(key, value, exclude=("stdout", "log", "json", "csv"))
    logger.record("private", media.Image(PIXELS, "NCHW"), exclude="tensorboard")


@pytest.mark.parametrize(
    ("media", "library"), [(rw.sinks, None), (sb3, None), (sb3, ours), (rw.sinks, sb3)]
)
def test_tensorboard_gets_what_sb3_writes(media, library):
    record_everything(theirs := sb3.configure("sb3", ["tensorboard"]), sb3)
    theirs.dump()
    model = rw.Agent(Recorder(n_steps=4), Counter(), tensorboard_log=".")
    if library is not None:
        model.set_logger(library.configure("Recorder_1", ["tensorboard"]))

    class Recording(rw.callbacks.BaseCallback):
        def _on_training_start(self):
            record_everything(self.logger, media)
            self.model.save("with media waiting")
            self.logger.dump()

    rows = Rows()
    model.learn(4, Recording(), log_interval=None, sinks=[rows])
    assert_same_events("Recorder_1", "sb3")
    assert rows.rows == [{"time/total_timesteps": 0, "number": 0.25, "text": "naïve"}]
    assert dict(rw.load("with media waiting", learner=Recorder).logger.name_to_value) == {
        "number": 0.25,
        "text": "naïve",
    }


def test_the_raw_writer_writes_what_pytorchs_does():
    def write(writer):
        writer.add_scalar("lap", torch.tensor(2), 3)
        writer.add_scalars("a/b", {"left": 1, "right": 2.5}, global_step=4)
        writer.add_text("note", "hello", 5)
        writer.add_histogram("usual", NUMBERS, 6)
        writer.add_histogram("three", NUMBERS, 6, bins=3)
        writer.add_image("one", PIXELS[0], 7)
        writer.add_images("many", PIXELS[:2], 8)
        writer.add_figure("plot", figure(), 9)
        writer.add_hparams({"rate": 0.5}, {"score": 2}, run_name="trial")
        writer.flush()

    class Direct(rw.callbacks.BaseCallback):
        def _init_callback(self):
            formats = self.logger.output_formats
            self.board = next(f for f in formats if isinstance(f, ours.TensorBoardOutputFormat))

        def _on_training_start(self):
            write(self.board.writer)

    with SummaryWriter("torch") as theirs:
        write(theirs)
    model, direct = rw.Agent(Recorder(n_steps=4), Counter(), tensorboard_log="."), Direct()
    model.learn(4, direct, log_interval=None)
    assert_same_events("Recorder_1", "torch")
    assert model.logger.dir == model.logger.get_dir() == "Recorder_1"
    with pytest.raises(rw.RollwrightError, match=r"no add_audio.*PyTorch's own"):
        direct.board.writer.add_audio("sound", NUMBERS[0])


@pytest.mark.parametrize(
    "video",
    [
        sb3.Video(torch.tensor(PIXELS[None]), fps=20),
        rw.sinks.Video(PIXELS.transpose(0, 2, 3, 1), 20, "THWC"),
    ],
)
def test_a_video_is_a_gif_of_its_frames(video):
    logger = ours.configure(".", ["tensorboard"])
    logger.record("video", video)
    logger.dump(3)
    content = summaries(".")[".", "video", 3].image.encoded_image_string
    np.testing.assert_array_equal(frames(content), PIXELS.transpose(0, 2, 3, 1))
    assert PIL.Image.open(io.BytesIO(content)).info["duration"] == 50


def test_a_histogram_counts_the_finite_values():
    logger = ours.configure(".", ["tensorboard"])
    logger.record("some", np.array([np.nan, 1, 1e30, -np.inf]))
    logger.record("none", np.full(2, np.nan))
    logger.dump()
    ((key, value),) = summaries(".").items()
    assert (key[1], value.histo.num, sum(value.histo.bucket)) == ("some", 2, 2)


def test_weights_and_biases_gets_its_own_types(monkeypatch):
    stand_in = types.SimpleNamespace(
        Image=lambda picture: ("image", np.asarray(picture)),
        Video=lambda file, format: (format, frames(file.read())),
        Histogram=lambda numbers: ("histogram", numbers),
    )
    monkeypatch.setitem(sys.modules, "wandb", stand_in)
    got, axes, config = {}, {}, {}
    run = types.SimpleNamespace(
        log=got.update,
        define_metric=lambda name, step_metric: axes.update({name: step_metric}),
        config=types.SimpleNamespace(update=lambda values, allow_val_change: config.update(values)),
    )

    def record(locals_, _):
        logger = locals_["self"].logger
        record_everything(logger, sb3)
        logger.record("video", rw.sinks.Video(PIXELS[None]))
        logger.record("private", NUMBERS, exclude="wandb")

    rw.Agent(Recorder(n_steps=4), Counter()).learn(
        4, record, sinks=[rw.sinks.WeightsAndBiases(run)]
    )
    assert config == {"rate": 3e-4, "n": 2, "name": "PPO"}
    assert (got["text"], got["time/total_timesteps"], "private" in got) == ("naïve", 4, False)
    rendered = PIXELS.transpose(0, 2, 3, 1)
    np.testing.assert_equal(got["picture/rendered"], ("image", rendered[0]))
    np.testing.assert_equal(got["video"], ("gif", rendered))
    np.testing.assert_equal(got["array"], ("histogram", NUMBERS.ravel()))
    assert (got["figure"][1].shape, axes["figure"]) == ((100, 200, 3), "time/total_timesteps")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: rw.sinks.Image(None, "HWC"), 'render_mode="rgb_array"'),
        (lambda: rw.sinks.Image(PIXELS[0], "HWC"), r"4 channels, got the shape \(3, 4, 5\)"),
        (lambda: rw.sinks.Image(PIXELS[0], "RGB"), "dataformats must have"),
        (lambda: rw.sinks.Video(PIXELS, 30), "axes NTCHW"),
        (lambda: rw.sinks.Video([PIXELS[0], PIXELS[0, 0]], 30, "TCHW"), "differ in shape"),
        (lambda: rw.sinks.Video(PIXELS[None], 0), "fps"),
        (lambda: rw.sinks.Figure("plot.png"), "matplotlib figure"),
        (lambda: rw.sinks.HParam({"rate": 1}, {}), "metric_dict needs a key"),
    ],
)
def test_media_that_cannot_be_shown_are_refused(make, message):
    with pytest.raises(rw.RollwrightError, match=message):
        make()
