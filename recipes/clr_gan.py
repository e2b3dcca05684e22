"""The half of BicycleGAN that starts from a latent."""

import keras_cycle as kc
from keras_cycle_recipes.bicycle_gan import BicycleGAN
from keras_cycle_recipes.two_cycle import TrainedNetworks


class LatentRegressorGAN(BicycleGAN):
    """BicycleGAN's latent cycle alone: a conditional GAN whose latent must be recoverable."""

    name = "clr-gan"

    cycled_realism_weight: float = 0.0
    target_weight: float = kc.setting(0.0, "Weight of L1 on the target cycle, which is left out.")
    kl_weight: float = kc.setting(0.0, "Weight of the KL term, which is left out.")
    latent_trains: TrainedNetworks = "both"  # No other term is left to train the encoder.
