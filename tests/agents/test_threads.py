"""An agent in other threads, and in a forked process."""

import io
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import rollwright as rw
from tests.instruments import same_bits, small, small_ppo


def saved(model):
    model.save(file := io.BytesIO(), replay=True)
    return file


@pytest.mark.parametrize("make", [small_ppo, lambda: small("DQN", "CartPole-v1")])
def test_a_checkpoint_from_another_thread_resumes_like_an_unbroken_run(make):
    model, files = make(), {}
    short_chunks = rw.callbacks.CheckpointCallback(every=100, save_path=".", keep=1)
    with ThreadPoolExecutor(1) as pool:
        training = pool.submit(model.learn, 1000, short_chunks)
        while not training.done():
            file = saved(model)
            files[model.num_timesteps // 300] = file
    training.result()
    halfway = [each for each in map(rw.load, files.values()) if 0 < each.num_timesteps < 1000]
    assert halfway
    assert all(same_bits(each.resume(), model) for each in halfway)


def test_a_callback_may_wait_for_a_thread_that_saves():
    model, steps = small_ppo(), []
    with ThreadPoolExecutor(1) as pool:
        model.learn(64, lambda *_: steps.append(pool.submit(saved, model).result(30)))
    assert [rw.load(file).num_timesteps for file in steps[::5]] == [4, 24, 44, 64]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="only Unix forks")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_gets_an_error_in_place_of_a_hang():
    (model := small_ppo()).save("model")
    uses = [
        lambda: model.predict([0, 0, 0, 0]),
        lambda: model.learn(1),
        lambda: model.save("child"),
        lambda: rw.evaluate(model),
        lambda: rw.load("model"),
        small_ppo,
    ]
    if not (child := os.fork()):
        refused = 0
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(30)
            for use in uses:
                with pytest.raises(rw.RollwrightError, match=r'forked.*get_context\("spawn"\)'):
                    use()
                refused += 1
        finally:
            os._exit(refused)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == len(uses)
