import json
import shutil
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest

import keras_cycle as kc
from keras_cycle import runs
from keras_cycle.backend.keras_internals import SafeModeScope

VERSION_0_1_0_RUN = Path(__file__).parents[1] / "compatibility" / "fixtures" / "version-0.1.0"


@pytest.mark.usefixtures("fast_training")
def test_run_of_version_0_1_0_can_be_audited(tmp_path):
    assert runs.audit_run(VERSION_0_1_0_RUN, tmp_path).verdict in ("inconclusive", "fail")
    assert (tmp_path / "report.html").is_file()


def test_later_format_and_truncated_model_are_refused(tmp_path):
    directory = shutil.copytree(VERSION_0_1_0_RUN, tmp_path / "run")
    model = directory / "model.keras"
    model.write_bytes(model.read_bytes()[:5000])
    for path in (directory, model):
        with pytest.raises(ValueError, match=r"model\.keras is truncated"):
            runs.load(path)
    (directory / "run.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(ValueError, match=r"upgrade.*version 99"):
        runs.load(directory)


def test_missing_path_and_missing_record_are_named(tmp_path):
    with pytest.raises(ValueError, match="absent does not exist"):
        runs.load(tmp_path / "absent")
    with pytest.raises(ValueError, match=r"has no run\.json"):
        runs.load(tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="Uses POSIX permissions.")
def test_unreadable_run_raises_permission_error(tmp_path):
    script = """
import os, pytest
from keras_cycle import runs
if os.geteuid() == 0:  # Permissions do not bind root.
    os.seteuid(65534)
for path in "private/run", "private/model.keras", "model.keras":
    with pytest.raises(PermissionError, match=path):
        runs.load(path)
"""
    tmp_path.chmod(0o755)
    (tmp_path / "private" / "run").mkdir(parents=True)
    (tmp_path / "model.keras").touch(0)
    (tmp_path / "private").chmod(0)
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    (tmp_path / "private").chmod(0o700)
    assert result.returncode == 0, result.stderr.decode()


@pytest.mark.parametrize("is_globally_unsafe", [False, True])
def test_code_in_a_model_is_refused_and_never_run(tmp_path, is_globally_unsafe):
    marker = str(tmp_path / "ran")
    layer = keras.layers.Lambda(lambda x, path=marker: (open(path, "w").close(), x)[1])  # noqa: PTH123
    keras.Sequential([keras.Input((1,)), layer]).save(tmp_path / "code.keras")
    Path(marker).unlink()
    with SafeModeScope(None):  # Restores the global setting afterwards.
        if is_globally_unsafe:
            keras.config.enable_unsafe_deserialization()
        with pytest.raises(ValueError, match=r"could not be loaded.*Lambda"):
            runs.load(tmp_path / "code.keras")
    assert not Path(marker).exists()


CUSTOM_RECIPE = """
import keras
import keras_cycle as kc

@keras.saving.register_keras_serializable("user")
class Quartic(keras.losses.Loss):
    def call(self, y_true, y_pred):
        return (y_true - y_pred) ** 4

@keras.saving.register_keras_serializable("user")
class Linear(keras.layers.Dense):
    pass

class Custom(kc.Recipe):
    name = "custom"
    has_custom_layer: bool = kc.setting(False, "Whether the layer is this file's.")

    def build(self, task):
        table = kc.Table(
            {"generator": (Linear if self.has_custom_layer else keras.layers.Dense)(2)},
            {"generated": kc.Apply("generator", "measurement")},
            {"error": kc.Term(Quartic(), "generated", "target")},
            {"generator": kc.Update(["generator"], ["error"])},
        )
        model = kc.CycleModel(table=table)
        model.compile(run_eagerly=True)
        return model
"""
PAIRS = np.random.default_rng(0).normal(size=(2, 8, 2))


def unregister_custom_classes():
    for name in ("user>Quartic", "user>Linear"):
        del keras.saving.get_custom_objects()[name]
    del sys.modules["keras_cycle_recipe_custom"]


def save_custom_model(directory, **settings):
    """Returns a saved model whose classes are no longer registered, as in a new process."""
    (directory / "custom.py").write_text(CUSTOM_RECIPE)
    model = kc.build(directory / "custom.py", *PAIRS, **settings)
    model.save(directory / "model.keras")
    unregister_custom_classes()
    return model


def test_sampling_needs_no_loss_class_and_saving_again_keeps_it(tmp_path):
    model = save_custom_model(tmp_path)
    loaded = runs.load(tmp_path / "model.keras")
    np.testing.assert_array_equal(loaded.sample(PAIRS[0], 1), model.sample(PAIRS[0], 1))
    with pytest.raises(ValueError, match="need the loss class 'user>Quartic'"):
        loaded.fit(*PAIRS, verbose=0)
    loaded.save(tmp_path / "copy.keras")
    complete = runs.load(tmp_path / "copy.keras", recipe=tmp_path / "custom.py")
    assert complete.test_on_batch(*PAIRS) == pytest.approx(model.test_on_batch(*PAIRS))


def test_custom_layer_needs_the_recipes_file(tmp_path):
    model = save_custom_model(tmp_path, has_custom_layer=True)
    with pytest.raises(ValueError, match=r"class 'Linear'\. .* give `--recipe FILE\.py`\.$"):
        runs.load(tmp_path / "model.keras")
    loaded = runs.load(tmp_path / "model.keras", recipe=tmp_path / "custom.py")
    np.testing.assert_array_equal(loaded.sample(PAIRS[0], 1), model.sample(PAIRS[0], 1))


def test_importing_the_package_after_keras_registers_every_serializable_class():
    script = "import keras, keras_cycle, sys; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    root = Path(kc.__file__).parent
    expected = {
        ".".join(path.relative_to(root.parent).with_suffix("").parts)
        for path in root.rglob("*.py")
        if "\n@serializable" in path.read_text()
    }
    assert len(expected) > 20 and not expected - set(modules)
