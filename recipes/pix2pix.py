"""Isola et al., "Image-to-image translation with conditional adversarial networks"."""

import keras

import keras_cycle as kc
from keras_cycle import Apply, Term, Update
from keras_cycle_recipes.discriminator import DiscriminatorRecipe


class Pix2Pix(DiscriminatorRecipe):
    """The deterministic baseline: a conditional discriminator and L1, with no latent."""

    name = "pix2pix"

    realism_weight: float = kc.setting(1.0, "Weight of the discriminator's score of a fake.")
    target_weight: float = kc.setting(100.0, "Weight of L1 to the target.", search=(10, 300))

    def build(self, task: kc.Task) -> kc.CycleModel:
        frame, architecture = task.residual_frame(), self.get_architecture(task)
        condition, code = task.shapes(frame)
        networks = {
            "generator": kc.networks.generator(condition, code, 0, architecture),
            "critic": kc.networks.critic(condition, code, architecture),
        }
        scores, terms, critic_terms = self.create_adversarial_entries(
            {"generated": self.realism_weight}, True
        )
        terms["target_reconstruction"] = Term(
            keras.losses.MeanAbsoluteError(), "generated", "target", self.target_weight
        )
        updates = {"generator": Update(["generator"], list(terms), decay=True)}
        if self.realism_weight:
            updates["critic"] = Update(["critic"], list(critic_terms), decay=True)
            terms |= critic_terms
        values = {"generated": Apply("generator", "measurement"), **scores}
        return self.create_model(kc.Table(networks, values, terms, updates), frame)
