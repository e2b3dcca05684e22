"""Hyatt and Lee's model."""

from typing import Literal

import keras_cycle as kc
from keras_cycle_recipes.shared import WassersteinRecipe

type TrainedNetworks = Literal["generator", "encoder", "both"]


class TwoCycle(WassersteinRecipe):
    """The paper's model: two cycles, batch KL terms and a Wasserstein critic.

    The consistency terms need noise-free downsampling. With any other operator, or none, the
    critic sees the measurement in their place.
    """

    name = "two-cycle"

    latent_size: int = kc.setting(32, "Length of z.", search=(8, 128), least=1, tiny=4, paper=100)
    generated_realism_weight: float = kc.setting(1.0, "Weight of the critic's score of a draw.")
    cycled_realism_weight: float = kc.setting(1.0, "Weight of its score of a rebuilt target.")
    target_weight: float = kc.setting(1.0, "Weight of L1 on the target cycle.", search=(0.3, 30))
    latent_weight: float = kc.setting(10.0, "Weight of L1 on the latent cycle.", search=(0.3, 30))
    generated_consistency_weight: float = kc.setting(10.0, "Weight of a draw's misfit.")
    cycled_consistency_weight: float = kc.setting(10.0, "Weight of a rebuilt target's misfit.")
    encoded_kl_weight: float = kc.setting(1.0, "Weight of the batch KL of the targets' latents.")
    cycled_kl_weight: float = kc.setting(1.0, "Weight of the batch KL of the cycled latents.")
    target_trains: TrainedNetworks = kc.setting("generator", "What the target cycle's L1 trains.")
    latent_trains: TrainedNetworks = kc.setting("encoder", "What the latent cycle's L1 trains.")
    conditional_encoder: bool = kc.setting(True, "Whether the encoder sees the measurement.")
    conditional_critic: bool = kc.setting(
        False, "Whether the critic sees the measurement, in place of the consistency terms."
    )
    encoder_only: bool = kc.setting(False, "Freeze the generator and the critic.")
    stop_patience: int | None = kc.setting(
        20, "Stop after this many epochs in which no validation loss improves.", least=1
    )

    def build(self, task: kc.Task) -> kc.CycleModel:
        frame, architecture = task.residual_frame(), self.get_architecture(task)
        condition, code = task.shapes(frame)
        factor = None if self.conditional_critic else task.exact_factor
        generator = kc.networks.generator(condition, code, self.latent_size, architecture)
        encoder = kc.networks.encoder(
            condition if self.conditional_encoder else None, code, self.latent_size, architecture
        )
        critic = kc.networks.critic(None if factor else condition, code, architecture)
        generator.trainable = critic.trainable = not self.encoder_only
        table = kc.models.two_cycles(
            generator,
            encoder,
            critic,
            consistency=kc.losses.DownsampleConsistency(factor) if factor else None,
            residuals=True,
            generated_realism_weight=self.generated_realism_weight,
            cycled_realism_weight=self.cycled_realism_weight,
            target_weight=self.target_weight,
            latent_weight=self.latent_weight,
            generated_consistency_weight=self.generated_consistency_weight,
            cycled_consistency_weight=self.cycled_consistency_weight,
            encoded_kl_weight=self.encoded_kl_weight,
            cycled_kl_weight=self.cycled_kl_weight,
            penalty_weight=self.penalty_weight,
            one_sided_penalty=self.one_sided_penalty,
            target_trains=_get_network_names(self.target_trains),
            latent_trains=_get_network_names(self.latent_trains),
            noise_epochs=self.noise_epochs,
            **self.get_critic_schedule(),
        )
        return self.create_model(table, frame, stop_patience=self.stop_patience)


def _get_network_names(choice: TrainedNetworks) -> list[str]:
    return ["generator", "encoder"] if choice == "both" else [choice]
