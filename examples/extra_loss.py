"""Add a loss: CartPole is the same in a mirror, so the policy should be too."""

import rollwright as rw


def mirror_loss(networks, batch):
    """Pushing left here should be as likely as pushing right in the mirrored state."""
    here = networks.distribution(batch.observation).discrete.probs
    mirrored = networks.distribution(-batch.observation).discrete.probs
    asymmetry = ((here - mirrored[..., ::-1]) ** 2).mean()
    return 5 * asymmetry, {"asymmetry": asymmetry}  # logged as train/asymmetry


model = rw.PPO("MlpPolicy", "CartPole-v1", n_envs=8, n_steps=256, extra_loss=mirror_loss, seed=0)
model.learn(60_000)
result = rw.evaluate(model)
print(result)
