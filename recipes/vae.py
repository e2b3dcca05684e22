"""Kingma and Welling, "Auto-encoding variational Bayes"."""

from keras_cycle_recipes.cvae import ConditionalVAE


class VAE(ConditionalVAE):
    """A plain variational autoencoder. It ignores the measurement, so it draws from the prior."""

    name = "vae"
    conditional = False
