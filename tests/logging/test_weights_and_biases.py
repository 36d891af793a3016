import pytest

import rollwright as rw
from rollwright.logging.logger import Logger
from tests.instruments import small_ppo
from tests.probes import Counter

STEPS = "time/total_timesteps"


class StandIn:
    """The two methods of a wandb run that the sink may call. wandb itself is never started."""

    def __init__(self):
        self.rows, self.axes = [], []

    def log(self, data):
        self.rows.append(data)

    def define_metric(self, name, step_metric=None):
        self.axes.append((name, step_metric))


def test_every_row_arrives_even_when_the_steps_start_again():
    run = StandIn()
    sinks = [rw.sinks.WeightsAndBiases(run)]
    model = small_ppo(Counter())
    model.learn(2 * model.n_steps, sinks=sinks).learn(model.n_steps, sinks=sinks)
    assert [row[STEPS] / model.n_steps for row in run.rows] == [1, 2, 1]
    assert [row["rollout/ep_rew_mean"] for row in run.rows] == [3, 3, 3]
    assert sorted(run.axes) == sorted((key, STEPS) for key in run.rows[0] if key != STEPS)


def test_offline_rows_have_their_own_axis_and_excluded_values_stay_out():
    run, logger = StandIn(), Logger()
    logger.sinks = [rw.sinks.WeightsAndBiases(run)]
    logger.record("private", 1, exclude="wandb")
    logger.record_row({"eval/mean_reward": -2.5, "time/pretraining_steps": 100, "absent": None})
    logger.settle(0)
    assert run.rows == [{"time/pretraining_steps": 100, "offline_eval/mean_reward": -2.5}]
    assert run.axes == [("offline_eval/mean_reward", "time/pretraining_steps")]


@pytest.mark.parametrize("run", [None, "my-project"])
def test_what_is_not_a_run_is_refused(run):
    with pytest.raises(rw.RollwrightError, match=r"what wandb.init\(\) returns"):
        rw.sinks.WeightsAndBiases(run)
