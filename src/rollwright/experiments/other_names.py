"""What users of SB3 and RL Zoo call our settings and algorithms, so that a hint is never wrong."""

from collections.abc import Collection

from rollwright import registry
from rollwright.errors import SettingError, unknown

SYNONYMS = {
    **dict.fromkeys(("n_timesteps", "total_timesteps", "num_timesteps", "timesteps"), "steps"),
    "lr": "learning_rate",
    "num_envs": "n_envs",
    "eval_freq": "eval_every",
    "n_eval_episodes": "eval_episodes",
    "save_freq": "checkpoint_every",
    "trained_agent": "start_from",
    "vec_env": "backend",
}
"""Each is a setting of ours under another name. The command line takes these."""

_SEARCH = "To tune settings, give `rollwright sweep` a file with a search."
_TRACKING = "To log to Weights & Biases, pass rw.sinks.WeightsAndBiases to learn(sinks=)."
_ADVICE = {
    **dict.fromkeys(("optimize", "optimize_hyperparameters", "optimization_log_path"), _SEARCH),
    **dict.fromkeys(("n_trials", "max_total_trials", "n_startup_trials", "trial_id"), _SEARCH),
    **dict.fromkeys(("sampler", "pruner", "storage", "study_name", "n_evaluations"), _SEARCH),
    **dict.fromkeys(("optim_plots", "n_jobs"), _SEARCH),
    **dict.fromkeys(("track", "wandb_project_name", "wandb_entity"), _TRACKING),
    **dict.fromkeys(("wandb_group", "wandb_tags"), _TRACKING),
    **dict.fromkeys(("noise_type", "noise_std"), 'Use action_noise: "{name: normal, sigma: 0.1}".'),
    **dict.fromkeys(
        ("replay_buffer_class", "replay_buffer_kwargs", "her"),
        'Use replay: hindsight, or "{name: hindsight, n_sampled_goal: 4}".',
    ),
    **dict.fromkeys(("exp_name", "tb_log_name", "log_dir"), "Name the run's folder with out."),
    **dict.fromkeys(("progress", "progress_bar"), "A run always shows its progress."),
    **dict.fromkeys(
        ("render", "render_mode"), "For videos, use eval_video or `rollwright record`."
    ),
    "frame_stack": 'Use env_kwargs: "{frame_stack: 4}"; or, outside any wrappers, vec_env_wrapper: '
    '"{name: rollwright.sb3:VecFrameStack, n_stack: 4}".',
    "net_arch": 'Use policy_kwargs: "{net_arch: [64, 64]}".',
    "monitor_kwargs": "To log keys of the info, use log_info.",
    "gym_packages": "Name the environment as module:Id-v0.",
    "eval_env_kwargs": "Evaluate afterwards, with `rollwright evaluate RUN --env-kwargs`.",
    "n_eval_envs": "Evaluation chooses how many copies it needs for eval_episodes.",
    "num_threads": "Set the environment variable ROLLWRIGHT_THREADS.",
    "save_replay_buffer": "A run's checkpoints always hold its replay.",
    "truncate_last_trajectory": "Episodes that cannot go on are always truncated.",
    "uuid": "Every run gets a new folder anyway.",
    "cuda": "Use device: cuda.",
}
_ALGORITHMS = {
    **dict.fromkeys(("ppomask", "maskableppo", "maskppo"), "Use ppo, which obeys action masks."),
    "her": "Use sac, td3, ddpg or dqn, with --replay hindsight.",
}


def unknown_setting(name: str, known: Collection[str]) -> str:
    """The message for a setting that is not among those `known`."""
    if SYNONYMS.get(name) in known:
        return f"Unknown setting {name!r}. Did you mean {SYNONYMS[name]!r}?"
    if name in _ADVICE:
        return f"Unknown setting {name!r}. {_ADVICE[name]}"
    return unknown("setting", name, known)


def refuse_algorithm(name: str) -> None:
    """Refuse a name from SB3's world that is none of ours, and whose nearest would mislead."""
    if (folded := registry.canonical(name)) in registry.names():
        return
    if folded in _ALGORITHMS:
        raise SettingError(f"Unknown algorithm {name!r}. {_ALGORITHMS[folded]}")
