from pathlib import Path

import optuna
import pytest
from optuna.storages.journal import JournalFileBackend

from rollwright.errors import StorageError
from rollwright.experiments.sweeps import file
from rollwright.experiments.sweeps.dispatcher import Dispatcher, Outcome
from rollwright.experiments.sweeps.processes import Kind, Message
from rollwright.experiments.sweeps.search import Searches, Study

TEXT = """
algorithms: ppo
environments: CartPole-v1
seeds: 2
steps: 1000
search:
  trials: {trials}
  pruner: {{name: median, n_startup_trials: 1}}
  space:
    learning_rate: {{low: 1e-5, high: 1e-2, log: true}}
    policy_kwargs.net_arch: [[8], [8, 8]]
"""


def opened(trials, more=""):
    Path("sweep.yaml").write_text(TEXT.format(trials=trials) + more)
    sweep = file.read(Path("sweep.yaml"))
    study = Study(Path("runs"), *sweep.searches[0], sweep.seeds)
    return study, Searches([study], sweep.seeds)


def finish(searches, runs, *scores):
    for run, score in zip(runs, scores, strict=True):
        assert not list(searches.evaluated(run, 100, score))
        assert not list(searches.ended(Outcome(run, "finished", score)))


def test_a_trial_is_judged_by_the_mean_of_its_seeds():
    study, searches = opened(3)
    finish(searches, searches.propose(), 10, 20)
    finish(searches, searches.propose(), 0, 40)  # the first seed alone would be pruned
    first, second = searches.propose()
    assert not list(searches.evaluated(first, 100, 30))
    assert list(searches.evaluated(second, 104, 0)) == [first, second]
    assert (study.best.number, study.best.value, searches.left) == (1, 20, 0)


def test_a_reopened_search_resumes_its_open_trial_and_makes_up_for_a_failed_one():
    _, searches = opened(3)
    done, failed, broken = (searches.propose() for _ in range(3))
    finish(searches, done, 1, 1)
    assert list(searches.ended(Outcome(next(iter(failed)), "failed"))) == list(failed)

    _, searches = opened(4)
    assert searches.left == 3 * 2
    resumed = searches.propose()
    assert {name: config.to_yaml() for name, config in resumed.items()} == {
        name: config.to_yaml() for name, config in broken.items()
    }
    trials = [done, failed, broken, searches.propose(), searches.propose()]
    assert len({next(iter(runs.values())).settings["learning_rate"] for runs in trials}) == 5
    assert searches.left == 0


def test_a_reopened_trial_is_pruned_with_the_log_of_its_finished_seed():
    _, searches = opened(2)
    finish(searches, searches.propose(), 10, 20)
    first, second = searches.propose()
    Path("runs", first).mkdir(parents=True)
    Path("runs", first, "progress.csv").write_text(
        "time/total_timesteps,eval/mean_reward\n50,\n104,4\n1000,90\n"
    )

    _, searches = opened(2)
    assert list(searches.propose()) == [first, second]
    assert not list(searches.ended(Outcome(first, "skipped", 90)))
    assert list(searches.evaluated(second, 100, 20)) == [first, second]


def test_a_search_goes_on_after_half_a_line_and_optuna_reads_its_journal():
    study, searches = opened(2)
    finish(searches, searches.propose(), 10, 20)
    journal, table = study.folder / "study.log", study.folder / "trials.csv"
    journal.write_bytes(journal.read_bytes() + b'{"op_code":4,"wor')
    table.unlink()
    _, searches = opened(2)
    assert "complete,15.0" in table.read_text()
    finish(searches, searches.propose(), 30, 40)
    storage = optuna.storages.JournalStorage(JournalFileBackend(str(journal)))
    trials = optuna.load_study(study_name=None, storage=storage).trials
    assert [trial.value for trial in trials] == [15, 35]


class FullPool:
    """One worker, whose disk is full."""

    size = 1

    def __init__(self):
        self.news = [Message(Kind.READY)]

    def hire(self, count):
        pass

    def send(self, worker, message):
        if message.kind == Kind.TRY:
            self.news += [Message(Kind.TRIED, value=(8, 0, False, "")), Message(Kind.READY)]
        else:
            self.news += [Message(Kind.BLOCKED, message.value.runs[0], "No space left.")]

    def receive(self):
        return [("only", self.news.pop(0))]


def test_a_full_disk_ends_a_search_and_costs_no_trial():
    dispatcher = Dispatcher(Path("runs"), FullPool(), opened(1)[1])
    with pytest.raises(StorageError, match="No space left"):
        [outcome for _ in range(9) for outcome in dispatcher.poll()]
    assert list(opened(1)[1].propose()) == list(dispatcher.configs)
    assert not list(Path("runs").rglob("error.txt"))


def test_a_sampler_may_go_unseeded():
    _, searches = opened(1, "  sampler: {name: tpe, seed: null}\n")
    assert len(searches.propose()) == 2
