"""What to use in place of the attributes of SB3's agents and policies that ours lack."""

import difflib
from collections.abc import Callable, Iterable
from typing import Any

_WEIGHTS = (
    "The networks are not PyTorch's. Read or change weights with model.get_parameters() and "
    "model.set_parameters(), or call the Equinox modules in model.networks."
)
_RATE = "Assign model.learning_rate, which takes a schedule too, and has effect at once."
_STEP = "Subclass the learner in rw.learners, and override one of its steps."
_SETUP = "The constructor and load() set everything up."
OWN_POLICY = (
    "A policy of your own is not translated from PyTorch. Pass its layers in policy_kwargs, as "
    "net_arch or as a features_extractor_class; or subclass the learner in rw.learners, and "
    "override its steps that build networks."
)


def by_name(advice: dict[str, str]) -> dict[str, str]:
    """From a table in which a key may list several names."""
    return {name: text for names, text in advice.items() for name in names.split()}


NEVER_CALLED = by_name(
    {
        "train": _STEP,
        "collect_rollouts": "To see or change each step, write a callback; or use rw.collect.",
        "lr_schedule _setup_lr_schedule _update_learning_rate": _RATE,
        "exploration_schedule": "Assign exploration_rate; or override it in rw.learners.DQN.",
        "_sample_action": "Subclass the learner in rw.learners, and override act or choose_action.",
        "_store_transition": "Pass reward_fn= or a part as replay=, or write a callback.",
        "_setup_model _create_aliases": "Override the learner's steps that build networks.",
        "_setup_learn _update_info_buffer _update_current_progress_remaining": "Write a callback.",
        "dump_logs _dump_logs": "Record values from a callback, or write a sink.",
        "_excluded_save_params _get_torch_save_params": "Checkpoints hold no attributes of yours.",
    }
)
"""Methods that change SB3's training if they are overridden, but would not change ours."""

OF_AGENT = NEVER_CALLED | by_name(
    {
        "rollout_buffer rollout_buffer_class rollout_buffer_kwargs": (
            "In a callback, read model.last_rollout() and model.last_samples(), and change rewards "
            "through self.locals or reward_fn=. For other advantages, override compute_advantages "
            "in rw.learners.PPO."
        ),
        "replay_buffer_class replay_buffer_kwargs": "The setting is called replay.",
        "q_net_target critic_target actor_target log_ent_coef ent_coef_optimizer": _WEIGHTS,
        "batch_norm_stats batch_norm_stats_target actor_batch_norm_stats critic_batch_norm_stats "
        "actor_batch_norm_stats_target critic_batch_norm_stats_target": _WEIGHTS,
        "use_sde sde_sample_freq use_sde_at_warmup": "gSDE is for PPO, A2C and SAC.",
        "action_noise": "That is for agents with a replay and continuous actions.",
        "policy_class policy_aliases": "The policy's name is model.get_learner().policy.",
        "_last_obs _last_original_obs _last_episode_starts _last_lstm_states": (
            "In a callback, read model.last_step(). learn() starts new episodes by itself after "
            "anything else has reset the environments."
        ),
        "_current_progress_remaining": "Read model.progress_remaining.",
        "_total_timesteps": "Use model.total_timesteps.",
        "_episode_num": "Read model.num_episodes.",
        "_n_updates": "The log has it, as train/n_updates.",
        "start_time": "The log has time/time_elapsed.",
        "ep_success_buffer": "The log has rollout/success_rate.",
        "_vec_normalize_env": "Call model.get_vec_normalize_env().",
        "_logger _custom_logger": "Call model.set_logger().",
        "_init_callback _wrap_env _convert_train_freq": _SETUP,
    }
)

READ_ONLY = by_name(
    {
        "policy q_net actor critic networks policy_state": _WEIGHTS,
        "logger": "Call model.set_logger().",
        "num_timesteps": "To count from zero, pass reset_num_timesteps=True to learn().",
        "n_envs observation_space action_space": "Call model.set_env().",
        "device": "Pass device= to load().",
    }
)

_OF_POLICY = by_name(
    {
        "optimizer optimizer_class optimizer_kwargs": f"{_RATE} To add a loss, pass extra_loss=.",
        "net_arch net_args activation_fn features_extractor_class features_extractor_kwargs "
        "ortho_init log_std_init normalize_images share_features_extractor": (
            "Read model.policy_kwargs."
        ),
        "action_dist action_net log_std get_std action_log_prob get_action_dist_params": (
            "Use model.policy.get_distribution(obs). To change a weight, use set_parameters()."
        ),
        "value_net": "Use model.policy.predict_values(obs).",
        "q1_forward": "Use model.policy.q_values(obs, actions).",
        "load": "Use rw.load(path).policy.",
        "_predict": "Use model.policy.predict(obs).",
        "reset_noise": "gSDE draws its noise by itself.",
        "to cpu cuda": "Pass device= to the constructor or to load().",
        "train": "Updates switch on dropout and batch statistics by themselves.",
    }
)


def advice(name: str) -> str:
    """For an attribute of SB3's policy, or of one of its networks."""
    return _OF_POLICY.get(name, _WEIGHTS)


def of_policy(name: str) -> str:
    """The message for an attribute that `model.policy` lacks."""
    return f"model.policy has no attribute {name!r}. {advice(name)}"


def of_agent(who: str, name: str, known: Iterable[str]) -> str:
    """The message for an attribute that an agent lacks."""
    if (hint := OF_AGENT.get(name)) is None and not name.startswith("_"):
        hint = "".join(f"Did you mean {x}?" for x in difflib.get_close_matches(name, [*known], 1))
    return f"{who} has no attribute {name!r}. {hint or ''}".rstrip()


class Network:
    """Stands for one of SB3's networks, which can only be called."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        vars(self).update(_name=name, forward=function)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        who = vars(self).get("_name")
        raise AttributeError(f"{who} can be called, but has no attribute {name!r}. {advice(name)}")

    def __setattr__(self, name: str, value: Any) -> None:
        self.__getattr__(name)
