"""The half of BicycleGAN that starts from a target."""

import keras_cycle as kc
from keras_cycle_recipes.bicycle_gan import BicycleGAN


class ConditionalVAEGAN(BicycleGAN):
    """BicycleGAN's target cycle alone: a variational autoencoder with a discriminator."""

    name = "cvae-gan"

    generated_realism_weight: float = 0.0
    latent_weight: float = kc.setting(0.0, "Weight of L1 on the latent cycle, which is left out.")
