"""Settings that several recipes have in common."""

import dataclasses
from typing import Any, Literal, Self

import keras

import keras_cycle as kc


class ResNeXtRecipe(kc.Recipe):
    """A recipe on the paper's networks, trained with Adam."""

    learning_rate: float = kc.setting(
        2e-3, "Adam's learning rate.", search=(2e-4, 6e-3), paper=1e-3
    )
    beta_1: float = kc.setting(0.5, "Adam's momentum.", search=[0.0, 0.5, 0.9], paper=0.9)
    normalization: Literal["layer", "batch"] | None = kc.setting(
        "layer", "Normalisation inside the networks."
    )

    def get_architecture(self, task: kc.Task) -> kc.networks.Architecture:
        """Returns the architecture of the task's preset, with this recipe's normalisation."""
        preset = kc.networks.ARCHITECTURES[task.preset]
        return dataclasses.replace(preset, normalization=self.normalization)

    def create_model(
        self, table: kc.Table, frame: kc.layers.Frame, **options: Any
    ) -> kc.CycleModel:
        """Returns a model of `table`, compiled with Adam. `options` go to `CycleModel`."""
        table.casewise = self.normalization != "batch"
        model = kc.CycleModel(table=table, frame=frame, **options)
        # These recipes' losses say little about their draws.
        model.default_callbacks.append(kc.callbacks.ValidationScores())
        model.compile(keras.optimizers.Adam(self.learning_rate, self.beta_1))
        return model


class WassersteinRecipe(ResNeXtRecipe):
    """A recipe with the paper's critic and its nested loop."""

    critic_steps: int = kc.setting(2, "Critic updates in each cycle.", search=(1, 5), least=1)
    critic_patience: int | None = kc.setting(
        None,
        "In place of critic_steps: train the critic until its validation loss has failed to "
        "improve this many times running.",
        least=1,
        paper=5,
    )
    critic_max_steps: int = kc.setting(50, "With patience, the most critic updates.", least=1)
    critic_validation_batches: int = kc.setting(
        5, "With patience, the validation batches.", least=1
    )
    penalty_weight: float = kc.setting(10.0, "Weight of each gradient penalty.")
    one_sided_penalty: bool = kc.setting(False, "Penalise only gradients longer than 1.")
    noise_epochs: float = kc.setting(
        0.25, "How long instance noise lasts; 0 turns it off.", tiny=0.0, paper=99.0
    )

    @classmethod
    def configure(cls, preset: str = "small", **settings: Any) -> Self:
        if "critic_steps" in settings:
            settings.setdefault("critic_patience", None)  # Overrides the preset's value.
        return super().configure(preset, **settings)

    def get_critic_schedule(self) -> dict[str, Any]:
        """Returns the arguments of `kc.models.critic_update`."""
        names = ("critic_steps", "critic_patience", "critic_max_steps", "critic_validation_batches")
        return {name: getattr(self, name) for name in names}
