"""The conditional variational autoencoder."""

from typing import ClassVar

import keras_cycle as kc
from keras_cycle import Apply, Term, Update
from keras_cycle_recipes.shared import ResNeXtRecipe


class ConditionalVAE(ResNeXtRecipe):
    """A conditional variational autoencoder, trained on the negative evidence lower bound.

    The decoder is `N(G(y, z), sigma**2 I)`. A draw is its mean, unless `decoder_noise` is set.
    """

    name = "cvae"
    conditional: ClassVar[bool] = True

    beta_1: float = 0.9
    latent_size: int = kc.setting(32, "Length of z.", search=(8, 128), least=1, tiny=4, paper=100)
    sigma: float = kc.setting(
        0.1, "The decoder's spread, where the targets span -1 to 1.", search=(0.02, 0.5), least=1e-6
    )
    elbo_draws: int = kc.setting(1, "Latents drawn for each case in training.", least=1)
    kl_weight: float = kc.setting(1.0, "Weight of the KL term.")
    decoder_noise: bool = kc.setting(False, "Whether a draw includes the decoder's noise.")

    def build(self, task: kc.Task) -> kc.CycleModel:
        frame = task.residual_frame() if self.conditional else task.range_frame()
        condition, code = task.shapes(frame)
        condition_inputs = ["measurement"] if self.conditional else []
        condition_shape = condition if self.conditional else None
        size, architecture = self.latent_size, self.get_architecture(task)
        networks = {
            "generator": kc.networks.generator(condition_shape, code, size, architecture),
            "encoder": kc.networks.encoder(condition_shape, code, 2 * size, architecture),
        }
        values = {
            "latent": Apply(kc.layers.LatentNoise(size), "measurement"),
            "moments": Apply("encoder", *condition_inputs, "target"),
            "encoded": Apply(kc.layers.Reparameterize(sample=False), "moments"),
        }
        cycled = [f"cycled_{draw}" for draw in range(self.elbo_draws)]
        for name in cycled:
            values[f"{name}_latent"] = Apply(kc.layers.Reparameterize(), "moments")
            values[name] = Apply("generator", *condition_inputs, f"{name}_latent")
        values["cycled"] = Apply(kc.layers.StackDraws(), *cycled)
        if self.decoder_noise:
            values["decoded"] = Apply("generator", *condition_inputs, "latent")
            values["generated"] = Apply(kc.layers.DecoderNoise(self.sigma), "decoded")
        else:
            values["generated"] = Apply("generator", *condition_inputs, "latent")
        terms = {
            "reconstruction": Term(
                kc.losses.GaussianReconstruction(self.sigma), "cycled", "target"
            ),
            "kl": Term(kc.losses.VariationalKLDivergence(), "moments", weight=self.kl_weight),
        }
        updates = {"autoencoder": Update(list(networks), list(terms), decay=True)}
        return self.create_model(kc.Table(networks, values, terms, updates), frame)
