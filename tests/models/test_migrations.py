"""Upgrades of the state that earlier releases stored."""

import json

import numpy as np
import pytest

from keras_cycle import migrations
from keras_cycle.models.training.state import EarlyStoppingState, TrainingState

VERSION_0_2_0_STATE = {
    **{"seed": 7, "epoch": 3, "batch": 4, "batches_per_epoch": 5, "step": 19, "progress": 0.4},
    **{"last_step": 25, "cool_down_steps": 6, "turn": 2, "turn_steps": 1, "turn_epoch": 3.6},
    "turn_plateau": {"best": [1.5], "stalls": 1},
    "epoch_plateau": {"best": [2.5], "stalls": 2},
}


def load_state(has_guarded_term, **changes):
    text, state = json.dumps(VERSION_0_2_0_STATE | changes), TrainingState(0)
    state.load({"position": np.frombuffer(text.encode(), np.uint8)}, has_guarded_term)
    return state


def test_every_field_of_version_0_2_0_is_kept():
    counts = {"epoch": 3, "batch": 4, "batches_per_epoch": 5, "step": 19, "turn": 2}
    assert load_state(has_guarded_term=False) == TrainingState(
        seed=7,
        **counts,
        progress=0.4,
        last_step=25,
        cooldown_steps=6,
        phase_steps=1,
        phase_start_epoch=3.6,
        phase_plateau=EarlyStoppingState([1.5], 1),
        plateau=EarlyStoppingState([2.5], 2),
    )
    assert load_state(has_guarded_term=True).overfitting == EarlyStoppingState([2.5], 2)


@pytest.mark.parametrize(("progress", "expected"), [(0.4, True), (0.0, False)])
def test_only_a_model_saved_during_fit_needs_calibration(progress, expected):
    assert load_state(has_guarded_term=True, progress=progress).needs_calibration == expected


def test_an_unknown_field_raises_rather_than_resetting_the_state():
    with pytest.raises(TypeError, match="lap"):
        load_state(has_guarded_term=False, lap=1)


def test_a_latent_map_without_stretch_gets_a_stretch_of_one():
    _, stretch, _ = variables = object(), object(), object()
    upgraded = migrations.upgrade_latent_map_weights({"0": 2.0, "1": 3.0}, variables, stretch)
    assert upgraded == {"0": 2.0, "1": 1.0, "2": 3.0}
    assert migrations.upgrade_latent_map_weights(upgraded, variables, stretch) == upgraded
