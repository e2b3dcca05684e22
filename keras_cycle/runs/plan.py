"""What a training run is asked to do."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from keras_cycle.data import SplitPolicy

AUDIT_CASES = 2000


@dataclasses.dataclass(frozen=True)
class TrainingPolicy(SplitPolicy):
    """The rules by which a job derives its choices from the data.

    A run records its policy and resumes under it, so a change of these defaults leaves it intact.

    Attributes:
        adapt_schedule: Whether the default batch size and epoch length depend on the cases.
    """

    adapt_schedule: bool = True


@dataclasses.dataclass(frozen=True)
class TrainingPlan:
    """Everything about `train` but its data and its output directory.

    Attributes:
        recipe: A recipe's name or Python file. By default, `registry.DEFAULT_RECIPE`.
        preset: `tiny`, `small` or `paper`.
        settings: The recipe's settings. Text is parsed, as it is for `--set`.
        bounds: The minimum and the maximum value of a target. By default they are inferred.
        quantization_step, atoms: As for `keras_cycle.build`.
        patch: See `keras_cycle.data.split`.
        epochs: Train for this many epochs, which a resumed run repeats exactly.
        minutes: Train for this long, counting building and compilation.
        seed: Fixes the split, the noise, the first weights and the order of the batches.
        audit_cases: How many test cases to audit; 0 for no audit. By default 2,000, or fewer
            for large images.
        checkpoint_seconds: See `keras_cycle.callbacks.Checkpoint`.
        precision: `float32`, `mixed_bfloat16` or `mixed_float16`. By default, Keras's policy.
        slice_size: See `keras_cycle.CycleModel`.
        devices: How many GPUs, or else parts of the CPU, share each batch.
    """

    recipe: str | None = None
    preset: str = "small"
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    bounds: tuple[float, float] | None = None
    patch: int | tuple[int, ...] | None = None
    epochs: int | None = None
    minutes: float | None = None
    seed: int = 0
    audit_cases: int | None = None
    checkpoint_seconds: float | None = None
    precision: str | None = None
    slice_size: int | None = None
    devices: int = 1
    quantization_step: float | None = None
    atoms: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        if self.minutes is not None and (self.epochs is not None or "epochs" in self.settings):
            raise ValueError("Give --epochs or --minutes. Received: both")
        for name in ("epochs", "slice_size", "devices"):
            if (count := getattr(self, name)) is not None and count < 1:
                raise ValueError(f"--{name} must be 1 or more. Received: {count}")
        if self.minutes is not None and not 0 < self.minutes < math.inf:
            raise ValueError(f"--minutes must be a positive number. Received: {self.minutes}")
        if self.bounds is not None and not self.bounds[0] < self.bounds[1]:
            raise ValueError(f"--bounds must be LOW,HIGH with LOW < HIGH. Received: {self.bounds}")
        if not 0 <= self.seed < 2**31:
            raise ValueError(f"--seed must be from 0 to {2**31 - 1}. Received: {self.seed}")
        if not 0 <= (self.audit_cases or 0) <= AUDIT_CASES:
            raise ValueError(
                f"--audit_cases must be from 0 to {AUDIT_CASES}. Received: {self.audit_cases}"
            )
