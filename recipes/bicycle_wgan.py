"""Hyatt and Lee's first experiment."""

from collections.abc import Mapping

import keras_cycle as kc
from keras_cycle_recipes.bicycle_gan import BicycleRecipe
from keras_cycle_recipes.shared import WassersteinRecipe


class BicycleWGAN(BicycleRecipe, WassersteinRecipe):
    """BicycleGAN with the paper's Wasserstein critic in place of its discriminator."""

    name = "bicycle-wgan"

    stop_patience: int | None = kc.setting(
        20, "Stop after this many epochs in which no validation loss improves.", least=1
    )

    def build(self, task: kc.Task) -> kc.CycleModel:
        model = super().build(task)
        model.stop_patience = self.stop_patience
        return model

    def create_critic_update(
        self, fake_weights: Mapping[str, float]
    ) -> tuple[kc.models.Contest, kc.Update]:
        entries = kc.models.wasserstein_contest(
            fake_weights,
            conditional=True,
            noise_epochs=self.noise_epochs,
            penalty_weight=self.penalty_weight,
            one_sided_penalty=self.one_sided_penalty,
        )
        update = kc.models.critic_update(entries.critic_terms, **self.get_critic_schedule())
        return entries, update
