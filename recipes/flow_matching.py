"""Flow matching on standardised residuals."""

from collections.abc import Mapping
from typing import Any

import keras

import keras_cycle as kc
from keras_cycle import Apply, Term
from keras_cycle_recipes.calibrated import CalibratedRecipe, Entries


class FlowMatching(CalibratedRecipe):
    """Calibrated: a few steps along a learned flow from noise to the target.

    `encode` follows the flow backwards, and `sample(..., steps=n)` trades time for accuracy.
    """

    name = "flow-matching"

    steps: int = kc.setting(
        8, "Evaluations of the velocity for one draw.", least=1, tiny=2, paper=16
    )

    def create_entries(
        self, task: kc.Task, code_shape: tuple, map_options: Mapping[str, Any]
    ) -> Entries:
        velocity = kc.networks.refiner(code_shape, self.size, code_shape[-1], timed=True)
        flow = kc.layers.ODEFlow([velocity], steps=self.steps, **map_options)
        values = {
            "time": Apply(kc.layers.RandomTime(), "measurement"),
            "error": Apply(
                "generator", "context", "target", "latent", "time", mode="velocity_error"
            ),
            "encoded": Apply("generator", "context", "target", mode="encode"),
        }
        terms = {"velocity": Term(keras.losses.MeanSquaredError(), "error")}
        return Entries({"generator": flow}, values, terms)
