import dataclasses
import gc

import keras
import pytest

import keras_cycle as kc
from keras_cycle.diagnostics.report import page


@pytest.fixture
def fast_training(monkeypatch):
    """For tests of jobs that train many models: skips costly steps that have tests of their own."""
    tiny = dataclasses.replace(
        kc.networks.ARCHITECTURES["tiny"], generator=(), encoder=(), critic=(), critic_head=()
    )
    monkeypatch.setitem(kc.networks.ARCHITECTURES, "tiny", tiny)
    monkeypatch.setattr(kc.callbacks.LatentStatistics, "_log_summaries", lambda self: None)
    monkeypatch.setattr(page, "render_page", lambda fields: "")
    gc.freeze()  # KerasTuner collects garbage twice a trial, over every object of the backend.
    set_graph_optimization(False)  # Each graph runs too few times to repay it.
    yield
    set_graph_optimization(True)
    gc.unfreeze()


def set_graph_optimization(is_enabled):
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": not is_enabled})
