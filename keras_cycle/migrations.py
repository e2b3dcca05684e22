"""Upgrades what earlier releases stored, so that other modules know only the current formats.

Each function takes data of any release and returns it in the current format. None imports Keras.
"""

from collections.abc import Mapping, Sequence
from typing import Any

_RENAMED_STATE_FIELDS = {
    "cool_down_steps": "cooldown_steps",
    "turn_steps": "phase_steps",
    "turn_epoch": "phase_start_epoch",
}

RUN_FORMAT_VERSION = 2
_FORMAT_1_POLICY = dict.fromkeys(
    [
        *["detect_dependence", "validate_by_position", "anisotropic_patches", "measure_with_halo"],
        *["augment", "adapt_schedule"],
    ],
    False,
)


def upgrade_training_state(fields: Mapping[str, Any], has_guarded_term: bool) -> dict[str, Any]:
    """Returns the fields of a `TrainingState`.

    Args:
        fields: The stored fields.
        has_guarded_term: Whether the model has a `guarded_term`. Up to 0.2.0, that selected which
            stopping rule used the one stored counter.
    """
    if "epoch_plateau" not in fields:
        return dict(fields)
    upgraded = {_RENAMED_STATE_FIELDS.get(name, name): value for name, value in fields.items()}
    epoch_counter = "overfitting" if has_guarded_term else "plateau"
    for old_name, name in [("turn_plateau", "phase_plateau"), ("epoch_plateau", epoch_counter)]:
        counter = upgraded.pop(old_name)
        upgraded[name] = {"best_losses": counter["best"], "wait_count": counter["stalls"]}
    # A finished fit reset `progress`, and then calibrated.
    upgraded["needs_calibration"] = has_guarded_term and fields["progress"] > 0
    return upgraded


def upgrade_latent_map_weights(
    store: Mapping[str, Any], variables: Sequence[Any], stretch: Any
) -> dict[str, Any]:
    """Returns the store for `LatentMap.load_own_variables`. Version 0.1 had no `stretch`.

    Args:
        store: The stored values, by their index as a string.
        variables: The layer's own variables, in Keras's order.
        stretch: The one of `variables` that is 1 if it was not stored.
    """
    values = [store[str(index)] for index in range(len(store.keys()))]
    if len(values) == len(variables) - 1:
        values.insert([variable is stretch for variable in variables].index(True), 1.0)
    return {str(index): value for index, value in enumerate(values)}


def upgrade_resnext_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the config of a `ResNeXtBlock`. Up to 0.2.0, it normalised inputs of any width."""
    return {"normalize_narrow_inputs": True, **config}


def upgrade_run_record(record: dict[str, Any]) -> dict[str, Any]:
    """Returns the contents of a run.json, or of a search's record, in the current format."""
    if record["format_version"] == 1:
        record = record | {"format_version": 2, "policy": _FORMAT_1_POLICY}
    if "policy" in record:  # A step that the policy does not name came later, so it was off.
        record = record | {"policy": {"calibration_split": False} | record["policy"]}
    return record
