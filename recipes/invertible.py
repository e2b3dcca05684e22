"""The conditional invertible network that the paper recommends."""

from collections.abc import Mapping
from typing import Any

import keras_cycle as kc
from keras_cycle import Apply, Term
from keras_cycle_recipes.calibrated import CalibratedRecipe, Entries


class Invertible(CalibratedRecipe):
    """Calibrated: affine couplings, with an exact `encode` and `log_likelihood`."""

    name = "invertible"

    blocks: int = kc.setting(
        1, "Residual blocks in each coupling.", search=(1, 3), least=1, paper=2
    )
    couplings: int = kc.setting(6, "Coupling layers.", search=[4, 6, 8], least=2, tiny=2, paper=12)
    likelihood_weight: float = kc.setting(
        0.3, "Weight of the negative log-likelihood per value.", search=(0.03, 1.0)
    )

    def create_entries(
        self, task: kc.Task, code_shape: tuple, map_options: Mapping[str, Any]
    ) -> Entries:
        couplings = [
            kc.networks.refiner(code_shape, self.size, 2 * code_shape[-1])
            for _ in range(self.couplings)
        ]
        values = {
            "encoded": Apply("generator", "context", "target", mode="encode"),
            "log_density": Apply("generator", "context", "target", mode="log_density"),
        }
        likelihood = kc.losses.NegativeLogLikelihood()
        terms = {"likelihood": Term(likelihood, "log_density", weight=self.likelihood_weight)}
        flow = kc.layers.CouplingFlow(couplings, **map_options)
        return Entries({"generator": flow}, values, terms)
