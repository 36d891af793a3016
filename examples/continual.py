"""Train on two tasks in turn. A reservoir keeps the first one's transitions, and so its skill."""

import rollwright as rw

tasks = {"A": rw.envs.Forgetting("A"), "B": rw.envs.Forgetting("B")}
model = rw.SAC(
    "MlpPolicy",
    tasks["A"],
    replay=rw.replay.Reservoir(),  # with OldestFirst(), task A is lost
    buffer_size=1000,
    learning_rate=1e-3,
    batch_size=64,
    policy_kwargs={"net_arch": [64, 64]},
    seed=0,
)
sequence = rw.callbacks.TaskSequence(tasks, every=2000, n_eval_episodes=200)
model.learn(sequence.total_steps, sequence)
print(sequence.scores)  # a row after each task, and a column for each
sequence.plot("tasks.png")

result = rw.evaluate(model, tasks["A"], episodes=200)
