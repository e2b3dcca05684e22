"""Bendel, Ahmad and Schniter, "A regularized conditional GAN for posterior sampling", 2023."""

import keras

import keras_cycle as kc
from keras_cycle import Apply, Term, Update
from keras_cycle_recipes.shared import WassersteinRecipe


class RegularizedGAN(WassersteinRecipe):
    """rcGAN: a conditional Wasserstein GAN with a reward for spread, tuned on validation data.

    The latent is noise on the target's grid. Under a noise-free linear operator the generator
    models the null space alone, so each draw agrees with its measurement.
    """

    name = "rcgan"

    critic_steps: int = 1
    noise_epochs: float = 0.0
    width: int = kc.setting(
        32, "Channels of the generator.", search=[32, 48, 64], least=1, tiny=8, paper=96
    )
    blocks: int = kc.setting(
        3, "Residual blocks before the latent enters, and again after.", least=1, tiny=1, paper=6
    )
    realism_weight: float = kc.setting(
        1e-2, "Initial weight of the critic's score of a draw.", search=(1e-3, 1e-1)
    )
    realism_epochs: float = kc.setting(
        20.0, "The epochs over which that weight falls by a factor of 1,000.", least=1e-6
    )
    control_steps: int = kc.setting(
        200, "Steps between two adjustments of the spread's reward.", least=1
    )

    def build(self, task: kc.Task) -> kc.CycleModel:
        frame, size = task.null_space_frame(), kc.networks.Size(self.width, self.blocks)
        if frame.has_case_masks:
            raise ValueError(
                "`rcgan` needs whole targets. Use a calibrated recipe. Received: targets with "
                "missing values, or inpainting"
            )
        condition, code = task.shapes(frame)
        refiner = kc.networks.refiner(code, size, code[-1])
        generator = kc.layers.OnePassMap([refiner], code[-1], frame.get_free_mask())
        conditioner = kc.networks.conditioner(
            condition, code, size, self.width, task.fit_baseline(frame), task.is_restoration
        )
        networks = {
            "conditioner": task.attach_backbone(conditioner, frame),
            "generator": generator,
            "critic": kc.networks.critic(condition, code, self.get_architecture(task)),
        }
        contest = kc.models.wasserstein_contest(
            {"generated": 1.0}, True, self.noise_epochs, self.penalty_weight, self.one_sided_penalty
        )
        noise = kc.layers.LatentNoise(generator.get_latent_shape(code))
        decay = kc.layers.ExponentialDecay(1e-3, self.realism_epochs)
        values = {
            "context": Apply("conditioner", "measurement"),
            "latent": Apply(noise, "measurement"),
            "generated": Apply("generator", "context", "latent"),
            "other_latent": Apply(noise, "measurement"),
            "other": Apply("generator", "context", "other_latent"),
            "mean": Apply(keras.layers.Average(dtype="float32"), "generated", "other"),
            "reward": Apply(kc.layers.SpreadReward(), "generated", "other"),
            **contest.values,
            "decayed_score": Apply(decay, "generated_score", "epoch"),
        }
        l1 = keras.losses.MeanAbsoluteError()
        terms = {
            "generated_realism": Term(
                kc.losses.Wasserstein(), "decayed_score", 1, self.realism_weight
            ),
            "mean_reconstruction": Term(l1, "mean", "target"),
            "spread_reward": Term(l1, "reward", weight=-1.0),
        }
        updates = {
            "generator": Update(["conditioner", "generator"], list(terms), decay=True),
            "critic": kc.models.critic_update(contest.critic_terms, **self.get_critic_schedule()),
        }
        table = kc.Table(networks, values, terms | contest.critic_terms, updates)
        model = self.create_model(table, frame)
        model.default_callbacks.append(kc.callbacks.SpreadController(self.control_steps))
        return model
