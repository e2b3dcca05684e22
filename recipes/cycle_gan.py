"""Zhu et al., "Unpaired image-to-image translation using cycle-consistent adversarial networks"."""

import keras

import keras_cycle as kc
from keras_cycle import Apply, Term, Update
from keras_cycle_recipes.discriminator import AdversarialLoss, DiscriminatorRecipe


class CycleGAN(DiscriminatorRecipe):
    """Unpaired translation: two generators, two discriminators and L1 on both round trips.

    No term compares a measurement with the target in its row, so the rows need not be pairs.
    There is no latent, so all draws for a measurement are equal.
    """

    name = "cycle-gan"

    adversarial_loss: AdversarialLoss = "least_squares"
    cycle_weight: float = kc.setting(10.0, "Weight of L1 on each round trip.", search=(1, 30))

    def build(self, task: kc.Task) -> kc.CycleModel:
        frame, architecture = task.range_frame(), self.get_architecture(task)
        measurement, target = task.shapes(frame)
        networks = {
            "generator": kc.networks.generator(measurement, target, 0, architecture),
            "measurer": kc.networks.generator(target, measurement, 0, architecture),
            "critic": kc.networks.critic(None, target, architecture),
            "measurement_critic": kc.networks.critic(None, measurement, architecture),
        }
        values = {
            "generated": Apply("generator", "measurement"),
            "measured": Apply("measurer", "target"),
            "cycled_target": Apply("generator", "measured"),
            "cycled_measurement": Apply("measurer", "generated"),
        }
        generator_terms: dict[str, Term] = {}
        critic_terms: dict[str, Term] = {}
        domains = (
            ("critic", "target", "generated"),
            ("measurement_critic", "measurement", "measured"),
        )
        for critic, real, fake in domains:
            entries = self.create_adversarial_entries(
                {fake: 1.0}, conditional=False, critic=critic, real=real
            )
            values |= entries.values
            critic_terms |= entries.critic_terms
            generator_terms |= entries.realism
            generator_terms[f"{real}_reconstruction"] = Term(
                keras.losses.MeanAbsoluteError(), f"cycled_{real}", real, self.cycle_weight
            )
        updates = {
            "generator": Update(["generator", "measurer"], list(generator_terms), decay=True),
            "critic": Update(["critic", "measurement_critic"], list(critic_terms), decay=True),
        }
        return self.create_model(
            kc.Table(networks, values, generator_terms | critic_terms, updates), frame
        )
