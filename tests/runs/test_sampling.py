import functools
import json
import shutil

import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st

import keras_cycle as kc
from keras_cycle import data, runs
from keras_cycle.operators import Downsample
from keras_cycle.runs import sampling, sampling_job

pytestmark = pytest.mark.filterwarnings("ignore:.*(need at least 19 draws|not calibrated)")


def create_scan(*shape, seed=0):
    return np.random.default_rng(seed).integers(30_000, 50_000, shape, dtype="uint16")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A model trained on patches of three 16-bit images of odd sizes."""
    directory = tmp_path_factory.mktemp("patches")
    for index, size in enumerate([(71, 45), (40, 83), (67, 67)]):
        tifffile.imwrite(directory / f"{index}.tif", create_scan(*size, seed=index))
    pairs = data.read_pairs(directory, operator=Downsample(2))
    report = runs.train(pairs, directory / "run", runs.TrainingPlan(preset="tiny", epochs=1))
    assert report.verdict == "inconclusive"
    return directory / "run"


@pytest.fixture(scope="module", autouse=True)
def load_model():
    """Loads each run once."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sampling, "load", functools.cache(runs.load))
        yield sampling.load


@pytest.fixture
def use_untrained_model(monkeypatch):
    def build(axes, target_shape, operator):
        operator, targets = operator.with_axes(axes), create_scan(8, *target_shape)
        arguments = {"operator": operator, "axes": axes, "preset": "tiny", "patches": True}
        model = kc.build(kc.registry.DEFAULT_RECIPE, operator(targets), targets, **arguments)
        monkeypatch.setattr(sampling, "load", lambda run, recipe: model)
        return operator

    return build


@pytest.fixture
def measurement_file(tmp_path):
    np.save(tmp_path / "m.npy", create_scan(2, 16, 16))
    return tmp_path / "m.npy"


@settings(max_examples=3, deadline=None, derandomize=True)
@given(st.integers(1, 15), st.integers(17, 200), st.sampled_from(["uint16", "float32"]))
def test_images_of_any_size_keep_their_names_and_units(run, tmp_path_factory, rows, columns, dtype):
    directory = tmp_path_factory.mktemp("images")
    images = {"cellule é": create_scan(rows, columns), "b.2": create_scan(16, 16)}
    for name, image in images.items():
        tifffile.imwrite(directory / f"{name}.tif", image.astype(dtype))
    runs.sample(run, directory, directory / "out", num_draws=2, seed=0)
    for name, image in images.items():
        draws = tifffile.imread(directory / "out" / f"{name}_draws.tif")
        np.testing.assert_allclose(Downsample(2)(draws), [image, image], rtol=1e-5)


def test_small_job_equals_model_sample(run, load_model, measurement_file, tmp_path):
    with pytest.warns(UserWarning, match="need at least 19 draws"):
        runs.sample(run, measurement_file, tmp_path / "out.npz", num_draws=2, seed=5)
    expected = load_model(run).sample(np.load(measurement_file), num_draws=2, seed=5)
    np.testing.assert_array_equal(np.load(tmp_path / "out.npz")["draws"], expected)


def test_chunked_job_repeats_no_draw_and_keeps_cases_in_order(
    run, measurement_file, tmp_path, monkeypatch
):
    monkeypatch.setattr(sampling_job, "_VALUES_PER_CALL", 2 * 32 * 32)
    runs.sample(run, measurement_file, tmp_path / "out.npz", num_draws=6, seed=0)
    outputs = np.load(tmp_path / "out.npz")["draws"]
    for draws, measurement in zip(outputs, np.load(measurement_file), strict=True):
        assert len(np.unique(draws, axis=0)) == 6
        np.testing.assert_allclose(Downsample(2)(draws), [measurement] * 6, rtol=1e-5)


def test_single_image_needs_no_case_axis_and_other_units_warn(run, tmp_path):
    np.save(tmp_path / "m.npy", create_scan(16, 16) / 65535)
    with pytest.warns(UserWarning, match="far outside"):
        runs.sample(run, tmp_path / "m.npy", tmp_path / "out.npz", num_draws=2)
    assert np.load(tmp_path / "out.npz")["mean"].shape == (1, 32, 32)


def test_tiff_stack_is_cases_for_an_image_model(run, tmp_path):
    tifffile.imwrite(tmp_path / "stack.tif", create_scan(2, 16, 16), photometric="minisblack")
    runs.sample(run, tmp_path / "stack.tif", tmp_path / "out.npz", num_draws=2)
    assert np.load(tmp_path / "out.npz")["mean"].shape == (2, 32, 32)


@pytest.mark.parametrize(
    ("axes", "target_shape", "case_shape"), [("X", (32,), (21,)), ("CX", (2, 32), (2, 21))]
)
def test_single_signal_is_sampled_to_npz(
    use_untrained_model, tmp_path, axes, target_shape, case_shape
):
    operator, signal = (
        use_untrained_model(axes, target_shape, Downsample(4)),
        create_scan(*case_shape),
    )
    np.save(tmp_path / "m.npy", signal)
    runs.sample("model.keras", tmp_path / "m.npy", tmp_path / "out.npz", num_draws=2)
    (draws,) = np.load(tmp_path / "out.npz")["draws"]
    np.testing.assert_allclose(operator(draws), [signal, signal], rtol=1e-5)
    with pytest.raises(ValueError, match=r"signals go to a \.npz file"):
        runs.sample("model.keras", tmp_path / "m.npy", tmp_path / "out")


def test_single_volume_is_sampled_to_tiff_and_npz(use_untrained_model, tmp_path):
    operator = use_untrained_model("ZYX", (16, 4, 4), Downsample((4, 1, 1)))
    volume = create_scan(5, 6, 7)
    tifffile.imwrite(tmp_path / "head.tif", volume)
    np.save(tmp_path / "head.npy", volume)
    runs.sample("model.keras", tmp_path / "head.tif", tmp_path / "out", num_draws=2, seed=0)
    runs.sample("model.keras", tmp_path / "head.npy", tmp_path / "out.npz", num_draws=2, seed=0)
    draws = tifffile.imread(tmp_path / "out" / "head_draws.tif")
    np.testing.assert_allclose(operator(draws), [volume, volume], rtol=1e-5)
    np.testing.assert_array_equal(np.load(tmp_path / "out.npz")["draws"], draws[None])


def test_measurements_are_not_overwritten(run, tmp_path):
    np.savez(tmp_path / "m.npz", x=create_scan(1, 16, 16))
    for source in (tmp_path / "m.npz", f"{tmp_path}/m.npz:x"):
        with pytest.raises(ValueError, match="must not be the measurements"):
            runs.sample(run, source, tmp_path / "m.npz")


def test_run_files_and_training_data_are_not_overwritten(run, measurement_file, tmp_path):
    (tmp_path / "link.npz").symlink_to(run / "held_out.npz")
    for out in (run / "held_out.npz", tmp_path / "link.npz"):
        with pytest.raises(ValueError, match="must not be a run's own file"):
            runs.sample(run, measurement_file, out)
    with pytest.raises(ValueError, match="must not be the run's training data"):
        runs.sample(run / "model.keras", measurement_file, run.parent)

    record_path = shutil.copytree(run, tmp_path / "run") / "run.json"
    record = json.loads(record_path.read_text()) | {"source_paths": [f"{tmp_path}/pairs.npz:x"]}
    record_path.write_text(json.dumps(record))
    np.savez(tmp_path / "pairs.npz", x=create_scan(3, 8, 8))
    with pytest.raises(ValueError, match="must not be the run's training data"):
        runs.sample(tmp_path / "run", measurement_file, tmp_path / "pairs.npz")


def test_results_of_other_cases_are_neither_mixed_in_nor_deleted(run, measurement_file, tmp_path):
    for _ in range(2):
        runs.sample(run, measurement_file, f"{tmp_path}/results.new/", num_draws=2)
    contents = {path: path.read_bytes() for path in (tmp_path / "results.new").iterdir()}
    np.save(measurement_file, create_scan(1, 16, 16))
    with pytest.raises(ValueError, match=r"results for other cases.*such as '1'"):
        runs.sample(run, measurement_file, tmp_path / "results.new", num_draws=2)
    assert {path: path.read_bytes() for path in (tmp_path / "results.new").iterdir()} == contents


@pytest.mark.parametrize("name", ["table.csv", "head.nii.gz", "draws.h5", "mean.TIF"])
def test_output_in_another_file_format_is_refused(run, measurement_file, tmp_path, name):
    with pytest.raises(ValueError, match=rf"must be a \.npz file or a .*{name}"):
        runs.sample(run, measurement_file, tmp_path / name)
    assert not (tmp_path / name).exists()
