"""Add a loss: CartPole is the same in a mirror, so the policy should be too."""

import rollwright as rw


def mirror_loss(networks, batch):
    """Pushing left here should be as likely as pushing right in the mirrored state."""
    here = networks.distribution(batch.observation).discrete.probs
    mirrored = networks.distribution(-batch.observation).discrete.probs
    asymmetry = ((here - mirrored[..., ::-1]) ** 2).mean()
    return 5 * asymmetry, {"asymmetry": asymmetry}  # logged as train/asymmetry


settings = rw.preset("ppo", "CartPole-v1") | {"normalize": False}  # the mirror is at a raw 0
model = rw.PPO("MlpPolicy", "CartPole-v1", extra_loss=mirror_loss, seed=0, **settings)
model.learn(40_000)
result = rw.evaluate(model)
print(result)
