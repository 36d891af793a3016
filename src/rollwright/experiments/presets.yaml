# Settings by algorithm, then by environment id or suite. A suite's `objectives` holds the
# published changes for each surrogate. What is under `with_NAME` applies unless the setting NAME
# is null. Several rows start from RL Baselines3 Zoo's values.

ppo:
  CartPole-v1: &cartpole
    steps: 100_000
    n_envs: 8
    n_steps: 32
    batch_size: 256
    n_epochs: 5
    gae_lambda: 0.98
    learning_rate: lin_2e-3
    clip_range: lin_0.2
    normalize: true
  Acrobot-v1:
    steps: 1_000_000
    n_envs: 16
    n_steps: 256
    batch_size: 256
    n_epochs: 4
    gae_lambda: 0.94
    learning_rate: lin_1e-3
    normalize: true
  Pendulum-v1:
    steps: 400_000
    n_envs: 8
    n_steps: 512
    batch_size: 128
    gamma: 0.95
    learning_rate: lin_1e-3
    normalize: true
  MountainCar-v0:
    steps: 1_000_000
    n_envs: 16
    n_steps: 16
    n_epochs: 4
    gae_lambda: 0.98
    normalize: true
  CartPole-accelerator: &accelerator
    steps: 20_000_000
    n_envs: 4096
    n_steps: 32
    batch_size: 16_384
    n_epochs: 4
    learning_rate: lin_3e-3
    normalize: true
  physics-accelerator:
    <<: *accelerator
    steps: 100_000_000
    n_steps: 16
    batch_size: 4096
    gamma: 0.97
    learning_rate: lin_6e-4
    policy_kwargs: {net_arch: [256, 256], log_std_init: -0.5}
  craftax-accelerator:
    steps: 1_000_000_000
    n_envs: 1024
    n_steps: 64
    batch_size: 8192
    n_epochs: 4
    gae_lambda: 0.8
    learning_rate: lin_2e-4
    ent_coef: 0.01
    max_grad_norm: 1.0
    policy_kwargs: {net_arch: [512, 512, 512]}
  brax/inverted_pendulum: &physics
    steps: 300_000
    n_envs: 64
    n_steps: 32
    batch_size: 256
    n_epochs: 5
    learning_rate: lin_1e-3
    normalize: true
    policy_kwargs: {log_std_init: -0.5}
  playground/CartpoleBalance:
    <<: *physics
    steps: 1_000_000
  jumanji/Snake-v1:
    steps: 3_000_000
    policy: MultiInputPolicy
    n_envs: 128
    n_steps: 32
    batch_size: 512
    n_epochs: 2
    gamma: 0.97
    learning_rate: lin_2e-3
    ent_coef: 0.01
    normalize: true
    policy_kwargs: {net_arch: [64, 64], activation_fn: relu}
  craftax/Craftax-Classic-Symbolic-v1:
    steps: 1_000_000
    n_envs: 64
    n_steps: 16
    batch_size: 256
    n_epochs: 2
    gamma: 0.97
    gae_lambda: 0.8
    learning_rate: lin_1e-3
    ent_coef: 0.01
    policy_kwargs: {net_arch: [128, 128], activation_fn: relu}
  MountainCarContinuous-v0:
    steps: 200_000
    n_envs: 8
    n_steps: 512
    batch_size: 256
    gamma: 0.9999
    gae_lambda: 0.95
    learning_rate: lin_3e-4
    normalize: true
    use_sde: true
    policy_kwargs: {log_std_init: -1}
  HalfCheetah-v5:
    steps: 1_000_000
    n_envs: 4
    n_steps: 512
    batch_size: 128
    gamma: 0.98
    gae_lambda: 0.92
    learning_rate: lin_2e-4
    normalize: true
    policy_kwargs: {net_arch: [256, 256], activation_fn: relu, log_std_init: -1.5}
  Hopper-v5: &legged
    steps: 1_000_000
    n_envs: 4
    n_steps: 512
    gamma: 0.995
    learning_rate: lin_3e-4
    normalize: true
    policy_kwargs: {log_std_init: -0.5}
  Walker2d-v5: *legged
  dm_control: *legged
  dm_control-pixels:
    policy: CnnPolicy
    n_envs: 8
    n_steps: 128
    batch_size: 256
    n_epochs: 4
  rollwright/Catch-v0:
    policy: CnnPolicy
    steps: 60_000
    n_envs: 24
    n_steps: 8
    batch_size: 96
    n_epochs: 2
    gamma: 0.9
    gae_lambda: 0.7
    learning_rate: lin_1e-3
    ent_coef: 0.01

  # The suites of Wang, He and Tan (2019). Their value loss has a factor of ½ that SB3's lacks.
  mujoco: &mujoco
    steps: 1_000_000
    n_envs: 2
    n_steps: 1024
    batch_size: 64
    normalize: true
    advantage_scope: rollout
    vf_coef: 0.25
    clip_range_vf: 0.2
    pessimistic_value_clip: true
  mujoco-halfcheetah:
    <<: *mujoco
    policy_kwargs: {log_std_init: -1.34}
  mujoco-humanoid:
    <<: *mujoco
    steps: 20_000_000
    n_envs: 64
    batch_size: 1024
    objectives:
      ratio_rollback: {objective: {slope: -0.02}, policy_kwargs: {log_std_init: -1.34657}}
      kl2clip: {objective: {kl_range: 0.03}, policy_kwargs: {log_std_init: -1.34657}}
      kl: {objective: {kl_range: 0.05}, policy_kwargs: {log_std_init: -0.5}}
      kl_klrollback_constant_withratio:
        objective: {kl_range: 0.05, slope: -0.4, ratio_weight: 0}
        policy_kwargs: {log_std_init: -0.5}
  atari:
    policy: CnnPolicy
    steps: 10_000_000
    n_envs: 8
    n_steps: 128
    batch_size: 256
    n_epochs: 4
    learning_rate: lin_2.5e-4
    clip_range: lin_0.1
    ent_coef: 0.01
    advantage_scope: rollout
    vf_coef: 0.25
    clip_range_vf: 0.1
    pessimistic_value_clip: true
    objectives:
      ratio_rollback: {objective: {slope: -0.01}}
      kl: {objective: {kl_range: lin_0.001}, ent_coef: 0}
      kl_ratiorollback: {objective: {kl_range: lin_0.001, slope: -0.05}}
      kl_klrollback_constant: {objective: {kl_range: lin_0.001, slope: -0.05}}
      kl_klrollback_constant_withratio: {objective: {kl_range: lin_0.0008, slope: -20}, ent_coef: 0}
      kl2clip: {objective: {kl_range: 0.001, width: lin_1}, ent_coef: 0}
  pong-quick:
    policy: CnnPolicy
    steps: 2_500_000
    env_kwargs: {screen_size: 52}
    n_envs: 8
    n_steps: 64
    batch_size: 128
    n_epochs: 3
    gamma: 0.98
    gae_lambda: 0.9
    learning_rate: lin_6e-4
    ent_coef: 0.01

ppo_lstm:
  CartPole-v1:
    <<: *cartpole
    n_epochs: 20
    learning_rate: lin_1e-3
    gamma: 0.98
    gae_lambda: 0.8
    policy_kwargs: {net_arch: [64], activation_fn: relu, ortho_init: false, lstm_hidden_size: 64}

a2c:
  CartPole-v1:
    steps: 500_000
    n_envs: 8
    learning_rate: lin_7e-4
  Acrobot-v1:
    steps: 1_000_000
    n_envs: 16
    learning_rate: lin_7e-4
    normalize: true
  Pendulum-v1:
    steps: 2_000_000
    n_envs: 16
    n_steps: 8
    gamma: 0.9
    gae_lambda: 0.9
    learning_rate: lin_1e-3
    normalize: true
  MountainCar-v0:
    steps: 2_000_000
    n_envs: 16
    normalize: true
  MountainCarContinuous-v0:
    steps: 400_000
    n_envs: 4
    n_steps: 100
    normalize: true
    use_sde: true
    sde_sample_freq: 16
    policy_kwargs: {ortho_init: false}
  HalfCheetah-v5: &a2c-mujoco
    steps: 1_000_000
    normalize: true
  Hopper-v5: *a2c-mujoco
  Walker2d-v5: *a2c-mujoco
  atari:
    policy: CnnPolicy
    steps: 10_000_000
    n_envs: 16
    ent_coef: 0.01
    vf_coef: 0.25
    policy_kwargs: {optimizer_class: rmsprop_tf_like, optimizer_kwargs: {eps: 1e-5}}

trpo:
  CartPole-v1:
    steps: 100_000
    n_envs: 2
    n_steps: 512
    batch_size: 512
    cg_damping: 1e-3
    gae_lambda: 0.98
    n_critic_updates: 20
  Pendulum-v1:
    steps: 200_000
    n_envs: 2
    n_steps: 1024
    gamma: 0.9
    n_critic_updates: 15
    normalize: true
  HalfCheetah-v5: &trpo-mujoco
    steps: 1_000_000
    n_envs: 2
    n_steps: 1024
    cg_max_steps: 25
    n_critic_updates: 20
    normalize: true
  Hopper-v5: *trpo-mujoco
  Walker2d-v5: *trpo-mujoco

ars:
  CartPole-v1:
    policy: LinearPolicy
    steps: 300_000
    n_delta: 4
    normalize: true
  HalfCheetah-v5:
    policy: LinearPolicy
    steps: 12_500_000
    n_envs: 16
    n_steps: 50
    n_delta: 32
    n_top: 4
    delta_std: 0.03
    normalize: true

dqn:
  CartPole-v1: &dqn-cartpole
    steps: 100_000
    learning_rate: lin_1e-3
    buffer_size: 100_000
    learning_starts: 1000
    batch_size: 64
    train_freq: 2
    target_update_interval: 250
    exploration_fraction: 0.16
    exploration_final_eps: 0.04
    n_steps: 3
    policy_kwargs: {net_arch: [128, 128]}
  LunarLander-v3:
    steps: 200_000
    learning_rate: lin_1e-3
    buffer_size: 200_000
    batch_size: 128
    gamma: 0.995
    target_update_interval: 250
    exploration_fraction: 0.12
    exploration_final_eps: 0.03
    double: true
    dueling: true
    n_steps: 5
    policy_kwargs: {net_arch: [128, 128]}
  Acrobot-v1: &dqn-acrobot
    steps: 100_000
    learning_rate: lin_6.3e-4
    buffer_size: 50_000
    batch_size: 128
    target_update_interval: 250
    exploration_fraction: 0.12
    exploration_final_eps: 0.1
    double: true
    n_steps: 3
    policy_kwargs: {net_arch: [128, 128]}
  MountainCar-v0:
    <<: *dqn-acrobot
    steps: 200_000
    learning_rate: lin_2e-3
    n_steps: 5
  rollwright/Catch-v0: &dqn-catch
    policy: CnnPolicy
    steps: 20_000
    learning_rate: lin_1e-3
    buffer_size: 20_000
    learning_starts: 1000
    gamma: 0.9
    target_update_interval: 250
    exploration_fraction: 0.3
  rollwright/BitFlipping-v0:
    steps: 100_000
    replay: hindsight
    learning_rate: lin_1e-3
    buffer_size: 100_000
    batch_size: 128
    gamma: 0.95
    target_update_interval: 500
    exploration_fraction: 0.2
    policy_kwargs: {net_arch: [256]}
  atari:
    policy: CnnPolicy
    steps: 10_000_000
    buffer_size: 100_000
    learning_starts: 100_000
    target_update_interval: 1000
    exploration_final_eps: 0.01

rainbow:
  CartPole-v1:
    steps: 80_000
    learning_rate: lin_3e-3
    buffer_size: 100_000
    learning_starts: 1000
    batch_size: 64
    target_update_interval: 250
    n_steps: 5
    normalize: {norm_reward: false}
    min_v: 0
    max_v: 100
  rollwright/Catch-v0:
    <<: *dqn-catch
    min_v: -1
    max_v: 1
  # Hessel et al. (2018). The dense layer leaves the encoder, to be noisy and in both streams.
  atari: &rainbow-atari
    policy: CnnPolicy
    steps: 50_000_000
    learning_rate: 6.25e-5
    learning_starts: 20_000
    target_update_interval: 8000
    min_v: -10
    max_v: 10
    policy_kwargs:
      net_arch: [512]
      features_extractor_kwargs: {features_dim: 0}
      optimizer_kwargs: {eps: 1.5e-4}
  # Dopamine's standard agent: atoms, three steps and priorities, without the other three parts.
  dopamine:
    <<: *rainbow-atari
    double: false
    dueling: false
    noisy: false
    replay: {name: prioritized, alpha: 0.5, beta: 0.5, epsilon: 1e-10}
    categorical_priority: cross_entropy
    exploration_fraction: 0.005 # 250,000 steps
    exploration_final_eps: 0.01
    evaluation_eps: 0.001

qrdqn:
  CartPole-v1:
    <<: *dqn-cartpole
    policy_kwargs: {net_arch: [128, 128], n_quantiles: 10}
  Acrobot-v1:
    <<: *dqn-acrobot
    policy_kwargs: {net_arch: [128, 128], n_quantiles: 25}
  atari:
    policy: CnnPolicy
    steps: 10_000_000
    buffer_size: 100_000
    learning_starts: 50_000
    exploration_fraction: 0.025

sac:
  Pendulum-v1: &sac-pendulum
    steps: 20_000
    learning_rate: lin_2e-3
    gamma: 0.98
    batch_size: 128
    policy_kwargs: {net_arch: [64, 64]}
  CartPole-v1:
    steps: 100_000
    learning_rate: lin_2e-3
    learning_starts: 1000
    batch_size: 64
    train_freq: 4
    tau: 0.02
    n_steps: 5
    target_entropy_scale: 0.7
    normalize: {norm_reward: false}
    policy_kwargs: {net_arch: [64, 64]}
  MountainCarContinuous-v0:
    steps: 50_000
    buffer_size: 50_000
    learning_starts: 0
    batch_size: 512
    gamma: 0.9999
    tau: 0.01
    train_freq: 32
    gradient_steps: 32
    ent_coef: 0.1
    use_sde: true
    policy_kwargs: {net_arch: [64, 64], log_std_init: -3.67}
  rollwright/Forgetting-v0:
    steps: 10_000
    tasks: [{task: A}, {task: B}]
    eval_episodes: 200
    replay: reservoir
    buffer_size: 1000
    learning_rate: 1e-3
    batch_size: 64
    policy_kwargs: {net_arch: [64, 64]}
  rollwright/Shortcuts-v0: &shortcuts
    steps: 15_000
    eval_episodes: 200
    learning_starts: 5000
    learning_rate: lin_1e-3
    gamma: 1
    tau: 0.02
    ent_coef: 0.05
    batch_size: 128
    policy_kwargs: {net_arch: [64, 64]}
  HalfCheetah-v5:
    steps: 1_000_000
    learning_rate: 1e-3
    learning_starts: 5000
    batch_size: 128
  HalfCheetah-quick:
    steps: 150_000
    learning_rate: 1e-3
    learning_starts: 3000
    batch_size: 128
    gamma: 0.98
    tau: 0.01
    normalize: {norm_reward: false}
    policy_kwargs: {net_arch: [64, 64]}
  Hopper-v5: &sac-mujoco
    steps: 1_000_000
    learning_starts: 10_000
  Walker2d-v5: *sac-mujoco
  dm_control: *sac-mujoco
  dm_control-pixels:
    policy: CnnPolicy
    steps: 250_000
    buffer_size: 100_000
    learning_starts: 1000
    batch_size: 128

tqc:
  Pendulum-v1: *sac-pendulum
  HalfCheetah-v5: *sac-mujoco
  Hopper-v5:
    <<: *sac-mujoco
    top_quantiles_to_drop_per_net: 5
  Walker2d-v5: *sac-mujoco

crossq:
  Pendulum-v1:
    <<: *sac-pendulum
    policy_delay: 2
  HalfCheetah-v5: *sac-mujoco
  Hopper-v5: *sac-mujoco
  Walker2d-v5: *sac-mujoco

td3: &td3
  Pendulum-v1:
    steps: 20_000
    learning_starts: 1000
    learning_rate: lin_3e-3
    gamma: 0.98
    tau: 0.01
    batch_size: 128
    action_noise: {name: normal, sigma: 0.1}
    policy_kwargs: {net_arch: [64, 64]}
  HalfCheetah-v5: &td3-mujoco
    steps: 1_000_000
    learning_starts: 10_000
    action_noise: {name: normal, sigma: 0.1}
  Hopper-v5: *td3-mujoco
  Walker2d-v5: *td3-mujoco

ddpg: *td3

bc:
  Pendulum-v1:
    steps: 0
    batch_size: 128
    policy_kwargs: {net_arch: [64, 64]}

awac:
  Pendulum-v1: &awac-pendulum
    steps: 10_000
    learning_rate: 1e-3
    gamma: 0.98
    tau: 0.01
    batch_size: 128
    policy_kwargs: {net_arch: [64, 64]}

iql:
  Pendulum-v1:
    <<: *awac-pendulum
    steps: 0
    offline_steps: 20_000

risk_sac:
  rollwright/Routes-v0:
    <<: *shortcuts
    steps: 160_000
    n_envs: 32
    learning_starts: 30_000
    batch_size: 256
    learning_rate: lin_3e-3
    # Without decay the variance critic fits its noise, and the actor finds the dips.
    policy_kwargs: {net_arch: [64, 64], optimizer_class: adamw, optimizer_kwargs: {weight_decay: 0.5}}
    min_v: -5
    max_v: 15
    support_dim: 81
  rollwright/Shortcuts-v0:
    <<: *shortcuts
    cvar_alpha: 0.1
    cmv_beta: 0
    min_v: -45
    max_v: 15
    support_dim: 61

offpac:
  CartPole-v1: &offpac
    steps: 300_000
    n_envs: 8
    train_freq: 16
    learning_starts: 1000
    buffer_size: 20_000
    batch_size: 16
    learning_rate: lin_1e-3
    target_update_interval: 3
    behaviour_update_interval: 10
    exploration_initial_eps: 0.3
    ent_coef: 0.01
    normalize: true
  Acrobot-v1: *offpac

selfplay:
  rollwright/SlimeVolley-v0:
    steps: 20_000_000
    eval_episodes: 50
    opponent: archive
    latest_share: 0.5
    swap_every: 32_768
    match_every: 0.05
    promotion_score: 0.5
    match_games: 40
    n_envs: 256
    n_steps: 128
    batch_size: 1024
    n_epochs: 3
    learning_rate: lin_2e-3
    ent_coef: 0.01
    normalize: {norm_reward: false}
  pgx/connect_four:
    steps: 3_000_000
    eval_episodes: 200
    opponent: latest
    n_envs: 256
    n_steps: 32
    batch_size: 512
    n_epochs: 2
    learning_rate: lin_1e-3
    ent_coef: 0.02
    policy_kwargs: {net_arch: [128, 128], activation_fn: relu}

mappo:
  mpe/simple_spread_v4: &spread
    steps: 1_000_000
    eval_episodes: 100
    n_envs: 16
    n_steps: 50
    batch_size: 400
    n_epochs: 8
    gamma: 0.9
    gae_lambda: 0.5
    learning_rate: lin_2e-3
    ent_coef: 0.01
    normalize: true
  jaxmarl/MPE_simple_spread_v3: *spread

rarl:
  CartPole-v1: &rarl
    steps: 600_000
    disturbance: {name: force, max_force: 0.12}
    with_disturbance: {adversary_kwargs: {ent_coef: 0.01, learning_rate: 3e-4}}
    n_envs: 8
    n_steps: 128
    batch_size: 256
    n_epochs: 5
    gae_lambda: 0.98
    learning_rate: lin_2e-3
    normalize: true
  Pendulum-v1:
    <<: *rarl
    steps: 400_000
    disturbance: force
    with_disturbance: {}
    gamma: 0.95
    gae_lambda: 0.95
    learning_rate: lin_3e-3
  Hopper-v5:
    steps: 500_000
    disturbance: {name: bodies, bodies: [foot]}
    with_disturbance: {protagonist_updates: 3, adversary_kwargs: {n_epochs: 5}}
    n_envs: 8
    n_steps: 256
    batch_size: 128
    gamma: 0.995
    learning_rate: lin_6e-4
    normalize: true
    policy_kwargs: {log_std_init: -0.5}
  InvertedPendulum-v5:
    steps: 100_000
    disturbance: {name: bodies, bodies: [pole]}
    n_envs: 8
    n_steps: 128
    batch_size: 256
    learning_rate: lin_2e-3
    normalize: true

rl2:
  rollwright/Bandit-v0: &bandit
    policy: MlpGruPolicy
    steps: 3_000_000
    eval_episodes: 1000
    episodes_per_trial: 10
    n_envs: 512
    n_steps: 10
    batch_size: 1280
    n_epochs: 2
    gamma: 1
    gae_lambda: 0.6
    learning_rate: lin_3e-3
    ent_coef: lin_0.02
    normalize: {norm_obs: false}
    policy_kwargs: {net_arch: [32], lstm_hidden_size: 32}
  bandit-100:
    <<: *bandit
    steps: 8_000_000
    episodes_per_trial: 100
    n_envs: 128
    n_steps: 100
    batch_size: 1600
    gamma: 0.97
    gae_lambda: 0.3
    learning_rate: lin_6e-3
    ent_coef: lin_0.05
  rollwright/PointNavigation-v0:
    <<: *bandit
    steps: 2_000_000
    eval_episodes: 100
    episodes_per_trial: 2
    n_envs: 128
    n_steps: 40
    gamma: 0.95
    gae_lambda: 0.9
    ent_coef: 0

reptile:
  rollwright/PointNavigation-v0:
    steps: 100_000
    buffer_size: 5000
    batch_size: 64
    gamma: 0.9
    tau: 0.02
    action_noise: {name: normal, sigma: 0.2}
    policy_kwargs: {net_arch: [64, 64]}
