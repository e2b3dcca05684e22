"""The base class of the recipes with a classifying discriminator."""

from collections.abc import Mapping
from typing import Literal

import keras

import keras_cycle as kc
from keras_cycle import Apply, Term
from keras_cycle_recipes.shared import ResNeXtRecipe

type AdversarialLoss = Literal["cross_entropy", "least_squares"]


class DiscriminatorRecipe(ResNeXtRecipe):
    """A recipe whose critic labels real cases 1 and fakes 0."""

    adversarial_loss: AdversarialLoss = kc.setting(
        "cross_entropy", "How the discriminator's score is compared with a label."
    )

    def create_adversarial_entries(
        self,
        fake_weights: Mapping[str, float],
        conditional: bool,
        critic: str = "critic",
        real: str = "target",
    ) -> kc.models.Contest:
        """Returns the table entries with which `critic` classifies values as real or fake.

        The terms are `<fake>_realism` for the generator, in the non-saturating form, and
        `<value>_discrimination` for the critic. The real case and the fakes each count for half.

        Args:
            fake_weights: The weight of each generated value's realism term, by the value's name.
            conditional: Whether the critic takes the measurement.
            critic: The name of the critic in the table's networks.
            real: The name of the real value.
        """
        loss = (
            keras.losses.BinaryCrossentropy(from_logits=True)
            if self.adversarial_loss == "cross_entropy"
            else keras.losses.MeanSquaredError()
        )
        condition_inputs = ["measurement"] if conditional else []
        values = {
            f"{name}_score": Apply(critic, *condition_inputs, name)
            for name in (real, *fake_weights)
        }
        realism = {}
        critic_terms = {f"{real}_discrimination": Term(loss, f"{real}_score", 1, 0.5)}
        fake_fraction = 0.5 / len(fake_weights)
        for name, weight in fake_weights.items():
            realism[f"{name}_realism"] = Term(loss, f"{name}_score", 1, weight)
            critic_terms[f"{name}_discrimination"] = Term(loss, f"{name}_score", 0, fake_fraction)
        return kc.models.Contest(values, realism, critic_terms)
