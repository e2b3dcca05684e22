"""The wiring of Hyatt and Lee's model, and of the Wasserstein critic in it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import keras

from keras_cycle import layers, losses
from keras_cycle.models.table.entries import Apply, Gradient, Term, Update
from keras_cycle.models.table.table import Table


class Contest(NamedTuple):
    """A critic's entries for a table. `realism` holds the generator's terms."""

    values: dict[str, Apply]
    realism: dict[str, Term]
    critic_terms: dict[str, Term]


def wasserstein_contest(
    fakes: Mapping[str, float],
    conditional: bool = False,
    noise_epochs: float = 0,
    penalty_weight: float = 10.0,
    one_sided_penalty: bool = False,
) -> Contest:
    """Has the network `critic` score `target` against the values named in `fakes`.

    The generator's terms are `<fake>_realism`, with the weights in `fakes`. The critic's are
    `wasserstein` and `<fake>_penalty`. A `conditional` critic takes `[measurement, image]`.
    """
    condition = ["measurement"] if conditional else []
    values: dict[str, Apply] = {}
    critic_inputs = {name: f"noisy_{name}" if noise_epochs else name for name in ("target", *fakes)}
    for name, input_name in critic_inputs.items():
        if noise_epochs:
            values[input_name] = Apply(layers.InstanceNoise(epochs=noise_epochs), name, "epoch")
        values[f"{name}_score"] = Apply("critic", *condition, input_name)
    realism, penalties = {}, {}
    for name, weight in fakes.items():
        values[f"{name}_blend"] = Apply(
            layers.RandomBlend(), critic_inputs["target"], critic_inputs[name]
        )
        values[f"{name}_slope"] = Gradient("critic", *condition, f"{name}_blend")
        realism[f"{name}_realism"] = Term(losses.Wasserstein(), f"{name}_score", 1, weight)
        penalty = losses.GradientPenalty(one_sided_penalty)
        penalties[f"{name}_penalty"] = Term(penalty, f"{name}_slope", weight=penalty_weight)
    scores = [f"{name}_score" for name in fakes]
    if len(scores) > 1:
        values["fake_score"] = Apply(keras.layers.Average(dtype="float32"), *scores)
        scores = ["fake_score"]
    values["score_gap"] = Apply(keras.layers.Subtract(dtype="float32"), "target_score", *scores)
    wasserstein = Term(losses.Wasserstein(), "score_gap", 1)
    return Contest(values, realism, {"wasserstein": wasserstein, **penalties})


def critic_update(
    terms: Mapping[str, Term],
    critic_steps: int = 5,
    critic_patience: int | None = None,
    critic_max_steps: int = 50,
    critic_validation_batches: int = 5,
) -> Update:
    """Returns the update of `critic`: `critic_steps` a phase, or early stopping by patience."""
    steps = critic_steps if critic_patience is None else critic_max_steps
    return Update(["critic"], list(terms), steps, critic_patience, critic_validation_batches)


def two_cycles(
    generator: keras.Layer,
    encoder: keras.Layer,
    critic: keras.Layer,
    *,
    latent_size: int | None = None,
    consistency: keras.losses.Loss | None = None,
    residuals: bool = False,
    conditional_critic: bool | None = None,
    conditional_encoder: bool | None = None,
    reconstruction: keras.losses.Loss | None = None,
    generated_realism_weight: float = 1.0,
    cycled_realism_weight: float = 1.0,
    target_weight: float = 1.0,
    generated_consistency_weight: float = 10.0,
    cycled_consistency_weight: float = 10.0,
    latent_weight: float = 10.0,
    encoded_kl_weight: float = 1.0,
    cycled_kl_weight: float = 1.0,
    penalty_weight: float = 10.0,
    one_sided_penalty: bool = False,
    target_trains: Sequence[str] = ("generator",),
    latent_trains: Sequence[str] = ("encoder",),
    noise_epochs: float = 0,
    **critic_schedule: int,
) -> Table:
    """The paper's table. Each turn updates the generator, the encoder, and then the critic.

        latent cycle:  latent -> generated = G(y, latent) -> cycled_latent = E(y, generated)
        target cycle:  target -> encoded = E(y, target)   -> cycled = G(y, encoded)

    Args:
        generator: Takes `[measurements, latents]` and outputs targets.
        encoder: Takes `[measurements, targets]`, or targets alone, and outputs latents.
        critic: Takes targets, or `[measurements, targets]`, and outputs scores.
        latent_size: By default, the latent has the shape of the encoder's output.
        consistency: A loss of `(measurements, targets)`, such as `DownsampleConsistency`.
        residuals: Whether the targets are residuals, whose measurement is zero.
        conditional_critic: Whether the critic takes the measurement. By default, its inputs tell;
            without declared inputs, it does not.
        conditional_encoder: The same for the encoder, which without declared inputs does.
        reconstruction: The loss of both cycles. By default, the mean absolute error.
        target_trains: The networks that the target cycle's reconstruction trains.
        latent_trains: The same for the latent cycle. A term that trains both lets them hide the
            latent in faint patterns.
        noise_epochs: How long instance noise on the critic's inputs lasts.
        **critic_schedule: As for `critic_update`.

    Reference: Hyatt and Lee, "Multi-modal generative adversarial networks make realistic and
    diverse but untrustworthy predictions when applied to ill-posed problems", SafeAI 2021.
    """
    if unknown := {*target_trains, *latent_trains} - {"generator", "encoder"}:
        raise ValueError(f"A cycle trains 'generator', 'encoder' or both. Received: {unknown}")
    if conditional_critic is None:
        conditional_critic = len(get_declared_inputs(critic)) == 2
    if conditional_encoder is None:
        conditional_encoder = len(get_declared_inputs(encoder)) != 1
    condition = ["measurement"] if conditional_encoder else []
    fakes = {"generated": generated_realism_weight, "cycled": cycled_realism_weight}
    contest = wasserstein_contest(
        fakes, conditional_critic, noise_epochs, penalty_weight, one_sided_penalty
    )
    values = {
        "latent": Apply(layers.LatentNoise(latent_size), "measurement"),
        "generated": Apply("generator", "measurement", "latent"),
        "cycled_latent": Apply("encoder", *condition, "generated"),
        "encoded": Apply("encoder", *condition, "target"),
        "cycled": Apply("generator", "measurement", "encoded"),
    }

    reconstruction = reconstruction or keras.losses.MeanAbsoluteError()
    batch_kl, measured = losses.BatchKLDivergence(), 0.0 if residuals else "measurement"
    terms = {
        "generator": contest.realism.copy(),
        "encoder": {
            "encoded_kl": Term(batch_kl, "encoded", weight=encoded_kl_weight),
            "cycled_kl": Term(batch_kl, "cycled_latent", weight=cycled_kl_weight),
        },
    }
    weights = {"generated": generated_consistency_weight, "cycled": cycled_consistency_weight}
    for name in weights if consistency else ():
        terms["generator"][f"{name}_consistency"] = Term(consistency, name, measured, weights[name])
    for network in target_trains:
        terms[network]["target_reconstruction"] = Term(
            reconstruction, "cycled", "target", target_weight
        )
    for network in latent_trains:
        terms[network]["latent_reconstruction"] = Term(
            reconstruction, "cycled_latent", "latent", latent_weight
        )

    updates = {network: Update([network], list(own)) for network, own in terms.items()}
    return Table(
        {"generator": generator, "encoder": encoder, "critic": critic},
        values | contest.values,
        terms["generator"] | terms["encoder"] | contest.critic_terms,
        updates | {"critic": critic_update(contest.critic_terms, **critic_schedule)},
    )


def get_declared_inputs(network: keras.Layer) -> list[keras.KerasTensor]:
    """Returns a functional model's inputs. Other networks declare none."""
    return list(getattr(network, "inputs", None) or ())


def infer_shapes(generator: keras.Layer) -> tuple[tuple, tuple] | None:
    """Returns the batch shapes of measurements and targets, if `generator` declares them fully."""
    if not (inputs := get_declared_inputs(generator)):
        return None
    shapes = tuple(inputs[0].shape), tuple(generator.outputs[0].shape)
    return None if None in (*shapes[0][1:], *shapes[1][1:]) else shapes


def infer_consistency(
    critic: keras.Layer, measurement_shape: tuple, target_shape: tuple
) -> losses.DownsampleConsistency | None:
    """Returns the paper's consistency loss, if these are the shapes of image super-resolution.

    A `critic` that takes the measurement enforces consistency itself, and needs none.
    """
    if len(get_declared_inputs(critic)) > 1 or {len(measurement_shape), len(target_shape)} != {4}:
        return None
    _, height, width, channels = measurement_shape
    factor = target_shape[1] // height
    is_enlarged = factor > 1 and target_shape[1:] == (height * factor, width * factor, channels)
    return losses.DownsampleConsistency(factor) if is_enlarged else None
