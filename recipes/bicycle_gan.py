"""Zhu et al., "Toward multimodal image-to-image translation"."""

import abc
from collections.abc import Mapping

import keras

import keras_cycle as kc
from keras_cycle import Apply, Term, Update
from keras_cycle_recipes.discriminator import DiscriminatorRecipe
from keras_cycle_recipes.shared import ResNeXtRecipe
from keras_cycle_recipes.two_cycle import TrainedNetworks


class BicycleRecipe(ResNeXtRecipe):
    """Two cycles through a variational encoder. A subclass supplies the critic's part.

    latent cycle:  latent -> generated = G(y, latent) -> cycled_latent = the mean of E(generated)
    target cycle:  target -> a draw from E(target)    -> cycled = G(y, that draw)
    """

    learning_rate: float = 2e-4
    beta_1: float = 0.5
    latent_size: int = kc.setting(8, "Length of z.", search=(4, 64), least=1, tiny=4)
    generated_realism_weight: float = kc.setting(1.0, "Weight of the critic's score of a draw.")
    cycled_realism_weight: float = kc.setting(1.0, "Weight of its score of a rebuilt target.")
    target_weight: float = kc.setting(10.0, "Weight of L1 on the target cycle.", search=(1, 100))
    latent_weight: float = kc.setting(0.5, "Weight of L1 on the latent cycle.", search=(0.1, 10))
    kl_weight: float = kc.setting(0.01, "Weight of the KL term.", search=(0.001, 0.1))
    target_trains: TrainedNetworks = kc.setting("both", "What the target cycle's L1 trains.")
    latent_trains: TrainedNetworks = kc.setting("generator", "What the latent cycle's L1 trains.")
    conditional_encoder: bool = kc.setting(False, "Whether the encoder sees the measurement.")
    encoder_only: bool = kc.setting(False, "Freeze the generator and the critic.")

    @abc.abstractmethod
    def create_critic_update(
        self, fake_weights: Mapping[str, float]
    ) -> tuple[kc.models.Contest, Update]:
        """Returns a conditional critic's table entries, and its update.

        Args:
            fake_weights: The weight of each generated value's realism term, by the value's name.
        """

    def build(self, task: kc.Task) -> kc.CycleModel:
        frame, architecture = task.residual_frame(), self.get_architecture(task)
        condition, code = task.shapes(frame)
        condition_inputs = ["measurement"] if self.conditional_encoder else []
        encoder_condition = condition if self.conditional_encoder else None
        networks = {
            "generator": kc.networks.generator(condition, code, self.latent_size, architecture),
            "encoder": kc.networks.encoder(
                encoder_condition, code, 2 * self.latent_size, architecture
            ),
            "critic": kc.networks.critic(condition, code, architecture),
        }
        networks["generator"].trainable = networks["critic"].trainable = not self.encoder_only
        values = {
            "latent": Apply(kc.layers.LatentNoise(self.latent_size), "measurement"),
            "generated": Apply("generator", "measurement", "latent"),
            "cycled_moments": Apply("encoder", *condition_inputs, "generated"),
            "cycled_latent": Apply(kc.layers.Reparameterize(sample=False), "cycled_moments"),
            "moments": Apply("encoder", *condition_inputs, "target"),
            "encoded": Apply(kc.layers.Reparameterize(sample=False), "moments"),
            "encoded_draw": Apply(kc.layers.Reparameterize(), "moments"),
            "cycled": Apply("generator", "measurement", "encoded_draw"),
        }
        l1 = keras.losses.MeanAbsoluteError()
        terms = {
            "target_reconstruction": Term(l1, "cycled", "target", self.target_weight),
            "latent_reconstruction": Term(l1, "cycled_latent", "latent", self.latent_weight),
            "kl": Term(kc.losses.VariationalKLDivergence(), "moments", weight=self.kl_weight),
        }
        trained_networks = {
            "generated_realism": "generator",
            "cycled_realism": "both",
            "target_reconstruction": self.target_trains,
            "latent_reconstruction": self.latent_trains,
            "kl": "encoder",
        }
        weights = {"generated": self.generated_realism_weight, "cycled": self.cycled_realism_weight}
        critic_updates = {}
        if fake_weights := {name: weight for name, weight in weights.items() if weight}:
            entries, critic_updates["critic"] = self.create_critic_update(fake_weights)
            values |= entries.values
            terms |= entries.realism | entries.critic_terms
        updates = {
            network: Update(
                [network],
                [term for term in terms if trained_networks.get(term) in (network, "both")],
                decay=True,
            )
            for network in ("generator", "encoder")
        }
        return self.create_model(kc.Table(networks, values, terms, updates | critic_updates), frame)


class BicycleGAN(BicycleRecipe, DiscriminatorRecipe):
    """BicycleGAN: two cycles, a variational encoder and a conditional discriminator."""

    name = "bicycle-gan"

    def create_critic_update(
        self, fake_weights: Mapping[str, float]
    ) -> tuple[kc.models.Contest, Update]:
        entries = self.create_adversarial_entries(fake_weights, conditional=True)
        return entries, Update(["critic"], list(entries.critic_terms), decay=True)
