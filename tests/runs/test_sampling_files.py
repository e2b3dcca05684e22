"""The files of `sample`, opened with each field's own library. The model is NumPy: no backend."""

import errno
import json
import math
import os
import subprocess
import sys
import types
from pathlib import Path

import nibabel
import numpy as np
import pytest
import tifffile
import xarray as xr
from PIL import Image

from keras_cycle import data, runs
from keras_cycle.axes import AxisSpec
from keras_cycle.data import grids, storage, writing
from keras_cycle.diagnostics.conformal import ConformalCalibrator
from keras_cycle.runs import sampling, sampling_job

pytestmark = pytest.mark.filterwarnings("ignore:.*need at least 19 draws")


class RepeatingModel:
    """Repeats each measured sample over its block, and adds noise of standard deviation 0.01."""

    conformal_calibrator = ood_detector = None
    frame = types.SimpleNamespace(packing=None)

    def __init__(self, axes, strides, channel_count=2):
        self.axes = self.measurement_axes = AxisSpec(axes)
        self.factors = self.axes.replace_spatial([1] * len(axes), strides)
        self.measurement_shape = tuple(channel_count if letter in "CF" else 8 for letter in axes)
        self.call_count, self.max_calls = 0, math.inf

    def check_shapes(self, shape):
        assert len(shape) == len(self.factors)

    def get_weights(self):
        return [np.array(self.factors)]

    def compute_target_shape(self, shape):
        return tuple(np.multiply(shape, self.factors).tolist())

    def sample(self, measurements, num_draws, seed, covariates):
        if self.call_count == self.max_calls:
            raise KeyboardInterrupt
        self.call_count += 1
        mean = np.kron(measurements, np.ones(self.factors))[:, None].repeat(num_draws, axis=1)
        return np.random.default_rng(seed).normal(mean, 0.01).astype("float32")


@pytest.fixture
def use_model(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def install(*arguments):
        model = RepeatingModel(*arguments)
        monkeypatch.setattr(sampling, "load", lambda run, recipe: model)
        return model

    return install


def sample(measurements, out, num_draws=3, **options):
    runs.sample("model.keras", measurements, out, num_draws, seed=0, **options)


def create_noise(*shape):
    return np.random.default_rng(0).uniform(1, 100, shape).astype("float32")


def assert_block_means_equal(fine, coarse):
    blocks = [n for f, c in zip(fine.shape, coarse.shape, strict=True) for n in (c, f // c)]
    means = np.reshape(np.asarray(fine), blocks).mean(axis=tuple(range(1, len(blocks), 2)))
    np.testing.assert_allclose(means, coarse, atol=0.05)


def create_map(values, **coordinates):
    """Returns a field on a grid that crosses the prime meridian, with a grid mapping."""
    coordinates |= {
        "lat": ("lat", [10.0, 8.0, 6.0], {"units": "degrees_north", "valid_max": 10.0}),
        "lon": ("lon", [356.0, 358.0, 0.0, 2.0], {"units": "degrees_east"}),
    }
    attributes = {"units": "K", "grid_mapping": "crs", "standard_name": "air_temperature"}
    crs = ((), 0, {"grid_mapping_name": "latitude_longitude"})
    dimensions = ("time", "lat", "lon")[-values.ndim :]
    return xr.Dataset({"tas": (dimensions, values, attributes), "crs": crs}, coordinates)


def write_run_record(targets, measurements=None):
    sources = {"targets": targets, "measurements": measurements}
    metadata = {role: grids.record_metadata(source) for role, source in sources.items()}
    Path("run.json").write_text(json.dumps({"format_version": 2, "metadata": metadata}))


@pytest.mark.parametrize("out", ["out.nc", "out/"])
def test_netcdf_keeps_dimensions_units_and_times_on_a_refined_grid(use_model, out):
    model, values = use_model("YX", (2, 2)), create_noise(2, 3, 4)
    noise = np.random.default_rng(1).normal(size=(200, 9, 4))
    model.conformal_calibrator = ConformalCalibrator().fit(noise[:, 0], noise[:, 1:])
    times = np.array(["2020-01-01", "2020-02-01"], "datetime64[ns]")
    create_map(values, time=times).to_netcdf("m.nc")
    sample("m.nc", out, 8, confidence_level=0.8)
    with xr.open_dataset(out.replace("/", "/m_results.nc"), decode_coords="all") as result:
        assert result["draws"].dims == ("time", "draw", "lat", "lon")
        for name in ("mean", "std", "lower", "upper"):
            assert (result[name].dims, result[name].units) == (("time", "lat", "lon"), "K")
        assert (result["lower"] < result["upper"]).all() and result.confidence_level == 0.8
        np.testing.assert_allclose(result.lat, [10.5, 9.5, 8.5, 7.5, 6.5, 5.5])
        np.testing.assert_allclose(result.lon, 355.5 + np.arange(8))
        np.testing.assert_array_equal(result.time, times)
        assert result.lat.attrs == {"units": "degrees_north"}
        assert result["mean"].crs.grid_mapping_name == "latitude_longitude"
        assert_block_means_equal(result["mean"], values)


def test_curvilinear_coordinates_are_refined_along_both_axes(use_model):
    use_model("YX", (2, 2))
    rows, columns = np.mgrid[:3, :4]
    coordinates = {"glat": (("nj", "ni"), 10.0 * rows + columns, {"units": "degrees_north"})}
    xr.Dataset({"ice": (("nj", "ni"), create_noise(3, 4))}, coordinates).to_netcdf("m.nc")
    assert str(data.read("m.nc").axes) == "YX"
    sample("m.nc", "out.nc")
    rows, columns = np.mgrid[:6, :8] / 2 - 0.25
    np.testing.assert_allclose(xr.load_dataset("out.nc")["mean"].glat, 10 * rows + columns)


def test_netcdf_files_are_stacked_along_their_times_if_they_share_a_grid(use_model, tmp_path):
    use_model("YX", (2, 2))
    (tmp_path / "in").mkdir()
    for day, values in enumerate(create_noise(2, 3, 4), 1):
        time = ((), 6, {"units": f"hours since 2020-01-0{day}"})
        create_map(values).assign(valid_time=time).to_netcdf(f"in/day{day}.nc")
    sample("in", "out.nc")
    with xr.open_dataset("out.nc") as result:
        assert result["mean"].dims == ("valid_time", "lat", "lon")
        expected = np.array(["2020-01-01T06", "2020-01-02T06"], "datetime64[ns]")
        np.testing.assert_array_equal(result.valid_time, expected)
        assert result["mean"].names.values.tolist() == ["day1", "day2"]
    with pytest.raises(ValueError, match="must not be the measurements"):
        sample("in", "in/day1.nc")
    create_map(values).assign(valid_time=time, lat=[3, 2, 1]).to_netcdf("in/day3.nc")
    with pytest.raises(ValueError, match=r"different grids need a directory.*day3\.nc"):
        sample("in", "out.nc")


def test_training_files_give_the_variable_the_units_and_an_unrelated_grid(use_model):
    model, times = use_model("F", ()), {"time": ("time", [1, 2], {"units": "days since 2020-1-1"})}
    create_map(create_noise(2, 3, 4), **times).to_netcdf("t.nc")
    gauges = (("time", "gauge"), create_noise(2, 12), {"units": "mV"})
    xr.Dataset({"voltage": gauges, "other": gauges}, times).to_netcdf("m.nc")
    write_run_record(data.read("t.nc"), data.read("m.nc:voltage"))
    model.axes, model.compute_target_shape = AxisSpec("YX"), lambda shape: (3, 4)
    model.sample = lambda m, num_draws, seed, covariates: m.reshape(-1, 1, 3, 4).repeat(
        num_draws, axis=1
    )
    sample("m.nc", "out.nc")
    with xr.open_dataset("out.nc") as result, xr.open_dataset("t.nc") as targets:
        xr.testing.assert_identical(result["mean"].coords, targets.tas.coords)
        assert (result["mean"].units, result["mean"].grid_mapping) == ("K", "crs")
    xr.Dataset({"voltage": (*gauges[:2], {"units": "V"})}).to_netcdf("m.nc")
    with pytest.warns(UserWarning, match="units 'V', but the model was trained on 'mV'"):
        sample("m.nc", "out.nc")


def test_csv_columns_are_taken_by_their_training_names(use_model, tmp_path):
    use_model("F", ())
    (tmp_path / "t.csv").write_text("mass,radius,a,b\n1,2,3,4\n5,6,7,8\n")
    write_run_record(data.read("t.csv:mass,radius"), data.read("t.csv:a,b"))
    (tmp_path / "m.csv").write_text("id,b,a\nfirst,20,10\n")
    sample("m.csv", "out.nc")
    with xr.open_dataset("out.nc") as result:
        assert result["mean"].sel(feature="radius").item() == pytest.approx(20, abs=0.05)


@pytest.mark.parametrize(
    ("axes", "strides", "factors", "frames"),
    [
        ("ZYX", (4, 1, 2), (4, 1, 2), ()),
        ("YX", (2, 3), (2, 3, 1), ()),
        ("YX", (2, 2), (2, 2, 1), (2,)),
    ],
)
def test_nifti_volume_stays_where_it_was(use_model, axes, strides, factors, frames):
    use_model(axes, strides)
    volume = create_noise(3, 4, 5, *frames)
    affine = np.array([[0, -2, 0, 90], [1.5, 0, 0, -126], [0, 0, 3, -72], [0, 0, 0, 1]])
    image = nibabel.Nifti1Image(volume, affine)
    image.set_sform(affine, "mni")
    image.header.set_xyzt_units("mm", "sec")
    image.header["pixdim"][4] = 2.5
    nibabel.save(image, "head.nii.gz")
    sample("head.nii.gz", "out")
    mean, draws = (nibabel.load(f"out/head_{kind}.nii.gz") for kind in ("mean", "draws"))
    assert_block_means_equal(mean.get_fdata(), volume)
    np.testing.assert_allclose(draws.get_fdata().mean(axis=-1), mean.get_fdata(), rtol=1e-6)
    for corner in (np.zeros(3), np.array(volume.shape[:3])):
        expected = nibabel.affines.apply_affine(affine, corner - 0.5)
        for result in (mean.get_sform(), mean.get_qform(), draws.affine):
            actual = nibabel.affines.apply_affine(result, corner * factors - 0.5)
            np.testing.assert_allclose(actual, expected, atol=1e-4)
    assert (mean.header["sform_code"], mean.header.get_xyzt_units()[0]) == (4, "mm")
    assert mean.header.get_zooms()[3:] == (2.5,) * len(frames)


@pytest.mark.parametrize(
    ("file_axes", "axes", "strides", "z_step"),
    [
        ("CYX", "YXC", (2, 4), None),
        ("ZYX", "YX", (2, 4), 3),
        ("ZCYX", "ZYXC", (3, 2, 4), 1),
        ("ZCYX", "CZYX", (3, 2, 4), 1),
    ],
)
def test_tiffs_are_imagej_hyperstacks_with_the_pixel_size(
    use_model, file_axes, axes, strides, z_step
):
    use_model(axes, strides)
    stack = create_noise(5, 2, 6, 7)[(0,) * (4 - len(file_axes))]
    metadata = {"axes": file_axes, "spacing": 3.0, "unit": "\\u00B5m"}
    tifffile.imwrite("cell.tif", stack, imagej=True, resolution=(2, 4), metadata=metadata)
    sample("cell.tif", "out")
    with (
        tifffile.TiffFile("out/cell_mean.tif") as mean,
        tifffile.TiffFile("out/cell_draws.tif") as draws,
    ):
        assert (mean.series[0].axes, draws.series[0].axes) == (file_axes, f"T{file_axes}")
        assert_block_means_equal(mean.asarray(), stack)
        np.testing.assert_allclose(draws.asarray().mean(axis=0), mean.asarray(), rtol=1e-6)
        np.testing.assert_array_equal(tifffile.imread("out/cell_q95.tif"), draws.asarray().max(0))
        assert mean.pages.first.resolution == (8, 8)
        assert mean.imagej_metadata["unit"] == "\\u00B5m"
        assert mean.imagej_metadata.get("spacing") == z_step
        first_page = mean.pages.first.asarray()
    with Image.open("out/cell_mean.tif") as picture, Image.open("out/cell_preview.png") as preview:
        np.testing.assert_array_equal(picture, first_page)
        assert np.std(preview) > 10


def test_regions_and_exceedance_reach_every_output(use_model, tmp_path, capsys):
    use_model("YX", (1, 2))
    np.save("m.npy", [[[1.0, 3.0], [10.0, 20.0]]])
    Image.fromarray(np.array([[7] * 4, [9] * 4], "uint8")).save("labels.png")
    for out in ("out.npz", "out.nc", "out"):
        sample("m.npy", out, region_labels="labels.png", exceedance_threshold=12)
    assert "no conformal calibration" in capsys.readouterr().out
    summary = json.loads((tmp_path / "out/0_summary.json").read_text())
    dataset = xr.load_dataset("out.nc")
    for result in (np.load("out.npz"), dataset, summary):
        assert list(result["region"]) == [7, 9] and "lower" not in result
        np.testing.assert_allclose(np.ravel(result["region_mean"]), [2, 15], atol=0.05)
        np.testing.assert_array_equal(np.ravel(result["region_exceedance_probability"]), [0, 1])
    assert dataset["region_draws"].dims == ("case", "draw", "region")
    expected = [[0, 0, 0, 0], [0, 0, 1, 1]]
    np.testing.assert_array_equal(tifffile.imread("out/0_exceedance_probability.tif"), expected)
    sample("m.npy", "out")
    assert not (tmp_path / "out/0_exceedance_probability.tif").exists()


@pytest.fixture
def four_cases(use_model, monkeypatch):
    """Each case takes two calls of the model."""
    monkeypatch.setattr(sampling_job, "_VALUES_PER_BATCH", 1)
    monkeypatch.setattr(sampling_job, "_VALUES_PER_CALL", 2 * 64)
    np.save("m.npy", create_noise(4, 4, 4))
    return use_model("YX", (2, 2))


def read_draws(out):
    if out.endswith(".npz"):
        return np.load(out)["draws"]
    return [tifffile.imread(f"{out}/{index}_draws.tif") for index in range(4)]


@pytest.mark.parametrize("out", ["out", "out.npz"])
def test_interrupted_job_resumes_to_the_same_draws(four_cases, tmp_path, out):
    sample("m.npy", "expected.npz")
    four_cases.call_count, four_cases.max_calls = 0, 5
    with pytest.raises(KeyboardInterrupt, match="same command resumes"):
        sample("m.npy", out)
    finished_names = {path.name[0] for path in tmp_path.glob("out/[!.]*")}
    assert finished_names == ({"0", "1"} if out == "out" else set())
    assert not (tmp_path / "out.npz").exists()
    four_cases.max_calls = math.inf
    sample("m.npy", out)
    assert four_cases.call_count == 8
    np.testing.assert_array_equal(read_draws(out), read_draws("expected.npz"))
    assert not list(tmp_path.rglob(".*"))


def test_other_job_does_not_resume_or_keep_earlier_results(four_cases, tmp_path):
    four_cases.max_calls = 6
    with pytest.raises(KeyboardInterrupt):
        sample("m.npy", "out")
    np.save("m.npy", -create_noise(4, 4, 4))
    four_cases.max_calls = 8
    with pytest.raises(KeyboardInterrupt):
        sample("m.npy", "out")
    (path,) = tmp_path.glob("out/*_mean.tif")
    assert tifffile.imread(path).max() < 0


def test_job_killed_while_writing_leaves_only_complete_files(four_cases, tmp_path):
    script = f"""
import os, runpy
from keras_cycle.runs import sampling, sampling_job
module = runpy.run_path({__file__!r})
sampling_job._VALUES_PER_BATCH, sampling_job._VALUES_PER_CALL = 1, 128
sampling.load = lambda run, recipe: module["RepeatingModel"]("YX", (2, 2))
sampling_job.write_preview = lambda path, *arrays: path.name.startswith("2") and os._exit(9)
module["sample"]("m.npy", "out")
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 9
    assert {path.name[0] for path in (tmp_path / "out").iterdir()} == {".", "0", "1"}
    sample("m.npy", "out")
    assert four_cases.call_count == 2
    assert len(read_draws("out")) == 4 and not list(tmp_path.rglob(".*"))


def test_failed_write_names_the_output_and_keeps_the_draws(four_cases, monkeypatch, tmp_path):
    def fail(path, results):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    (tmp_path / "out.npz").write_text("earlier")
    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"write out\.npz: No space"):
        patch.setattr(writing, "write_npz", fail)
        sample("m.npy", "out.npz")
    assert (tmp_path / "out.npz").read_text() == "earlier"
    sample("m.npy", "out.npz")
    assert four_cases.call_count == 8 and len(read_draws("out.npz")) == 4


def test_output_is_locked_and_written_through_a_link(four_cases, tmp_path):
    (tmp_path / "link.npz").symlink_to("out.npz")
    (lock := tmp_path / ".out.npz.sampling").mkdir()
    with storage.lock_directory(lock, ""), pytest.raises(ValueError, match="Another process"):
        sample("m.npy", "link.npz")
    sample("m.npy", "link.npz")
    assert (tmp_path / "link.npz").is_symlink() and len(read_draws("out.npz")) == 4
