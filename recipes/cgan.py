"""Mirza and Osindero, "Conditional generative adversarial nets"."""

from typing import ClassVar

import keras_cycle as kc
from keras_cycle import Apply, Update
from keras_cycle_recipes.discriminator import DiscriminatorRecipe


class ConditionalGAN(DiscriminatorRecipe):
    """A conditional GAN: the generator and the discriminator both see the measurement."""

    name = "cgan"
    conditional: ClassVar[bool] = True

    latent_size: int = kc.setting(32, "Length of z.", search=(8, 128), least=1, tiny=4, paper=100)
    critic_steps: int = kc.setting(1, "Critic updates in each cycle.", search=(1, 3), least=1)

    def build(self, task: kc.Task) -> kc.CycleModel:
        frame = task.residual_frame() if self.conditional else task.range_frame()
        condition, code = task.shapes(frame)
        condition_inputs = ["measurement"] if self.conditional else []
        condition_shape = condition if self.conditional else None
        architecture = self.get_architecture(task)
        networks = {
            "generator": kc.networks.generator(
                condition_shape, code, self.latent_size, architecture
            ),
            "critic": kc.networks.critic(condition_shape, code, architecture),
        }
        values = {
            "latent": Apply(kc.layers.LatentNoise(self.latent_size), "measurement"),
            "generated": Apply("generator", *condition_inputs, "latent"),
        }
        scores, realism, critic_terms = self.create_adversarial_entries(
            {"generated": 1.0}, self.conditional
        )
        updates = {
            "generator": Update(["generator"], list(realism), decay=True),
            "critic": Update(["critic"], list(critic_terms), self.critic_steps, decay=True),
        }
        table = kc.Table(networks, values | scores, realism | critic_terms, updates)
        return self.create_model(table, frame)
