"""Goodfellow et al., "Generative adversarial nets"."""

from keras_cycle_recipes.cgan import ConditionalGAN


class GAN(ConditionalGAN):
    """A plain GAN. It ignores the measurement, so it draws from the prior."""

    name = "gan"
    conditional = False
