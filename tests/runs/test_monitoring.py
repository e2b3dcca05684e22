"""What `train` keeps and logs of a model whose losses say little about its draws."""

import sys

import keras
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

import keras_cycle as kc
from keras_cycle import cli

RECIPE = """
import keras
import keras_cycle as kc

@keras.saving.register_keras_serializable("user")
class Drifting(keras.layers.Dense):
    pass

class Drift(kc.Recipe):
    '''Its loss falls while its draws move away from the targets.'''

    name = "drift"

    def build(self, task):
        table = kc.Table(
            {"generator": Drifting(2, kernel_initializer="zeros")},
            {"generated": kc.Apply("generator", "measurement")},
            {"error": kc.Term(keras.losses.MeanAbsoluteError(), "generated", 100.0)},
            {"generator": kc.Update(["generator"], ["error"])},
        )
        model = kc.CycleModel(table=table)
        model.compile(keras.optimizers.SGD(1.0), run_eagerly=True)
        return model
"""
MEASUREMENTS, TARGETS = np.random.default_rng(0).normal(size=(2, 80, 2))


def train_drifting_model(directory, preset):
    """Returns the run, and the generator's bias after each epoch."""
    (directory / "drift.py").write_text(RECIPE)
    plan = kc.runs.TrainingPlan(str(directory / "drift.py"), preset, epochs=3, audit_cases=0)
    biases = []
    record = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, logs: biases.append(record.model.generator.bias.numpy())
    )
    kc.runs.train(kc.data.pair(TARGETS, MEASUREMENTS), directory / "run", plan, [record])
    return directory / "run", biases


@pytest.mark.usefixtures("fast_training")
@pytest.mark.parametrize(("preset", "kept_epoch"), [("tiny", 0), ("paper", 2)])
def test_train_keeps_the_best_weights_except_as_in_the_paper(preset, kept_epoch, tmp_path):
    run, biases = train_drifting_model(tmp_path, preset)
    assert biases[0][0] < biases[2][0]
    np.testing.assert_array_equal(kc.load(run).generator.bias.numpy(), biases[kept_epoch])


@pytest.mark.usefixtures("fast_training")
def test_run_has_hparams_and_samples_with_its_recipes_file(tmp_path, capsys):
    run, _ = train_drifting_model(tmp_path, "tiny")
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    (content,) = events.PluginTagToContent("hparams").values()
    hparams = metadata.parse_session_start_info_plugin_data(content).hparams
    assert (hparams["recipe"].string_value, hparams["epochs"].number_value) == ("drift", 3)

    del keras.saving.get_custom_objects()["user>Drifting"], sys.modules["keras_cycle_recipe_drift"]
    np.save(tmp_path / "new.npy", MEASUREMENTS)
    command = ["sample", f"--run={run}", f"--measurements={tmp_path}/new.npy"]
    command.append(f"--out={tmp_path}/draws.npz")
    assert cli.main(command) == 1
    assert "--recipe FILE.py" in capsys.readouterr().err
    assert cli.main([*command, f"--recipe={tmp_path}/drift.py"]) == 0
