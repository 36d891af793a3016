"""The names of SB3 and sb3-contrib that have no counterpart, and what to use in their place."""

from rollwright.agents.sb3_attributes import OF_AGENT, OWN_POLICY, by_name

_ADVICE = by_name(
    {
        "AsyncEval": (
            "ARS shares its candidates among its environments. Pass n_envs=, and for processes "
            'backend="subprocess".'
        ),
        "OnPolicyAlgorithm OffPolicyAlgorithm": (
            "Every agent is a BaseAlgorithm. To write an algorithm, subclass rw.Learner or "
            "rw.ReplayLearner."
        ),
        "RolloutBuffer DictRolloutBuffer RolloutBufferSamples": OF_AGENT["rollout_buffer"],
        "BaseBuffer ReplayBuffer DictReplayBuffer NStepReplayBuffer ReplayBufferSamples": (
            "An agent makes its own replay, and takes n_steps=, or parts as replay=. For a loop "
            "of your own, use rw.replay.Buffer."
        ),
        "MlpExtractor BaseModel ContinuousCritic Actor QNetwork": OWN_POLICY,
        "Distribution CategoricalDistribution DiagGaussianDistribution make_proba_distribution": (
            "Use model.policy.get_distribution(obs), or in a learner those of rw.maths."
        ),
        "polyak_update explained_variance": "In a learner, use the one in rw.maths.",
        "update_learning_rate": OF_AGENT["lr_schedule"],
        "preprocess_obs": "model.policy and the encoders prepare raw observations by themselves.",
        "get_device": 'Pass device="auto", and read model.device.',
        "get_system_info": "Pass print_system_info=True to load().",
        "configure_logger": "Use configure.",
    }
)


def refuse_absent(name: str) -> None:
    """As an `ImportError`, since `from ... import` would drop the text of an `AttributeError`."""
    if name in _ADVICE:
        raise ImportError(f"rollwright.sb3 has no {name}. {_ADVICE[name]}", name="rollwright.sb3")
