"""NetCDF, NIfTI and HDF5 files, and TIFF stacks, written by each field's own library."""

import h5py
import netCDF4
import nibabel
import numpy as np
import pytest
import tifffile
import xarray as xr

from keras_cycle import data
from keras_cycle.data import decoding
from keras_cycle.data.formats import nifti, tiff
from keras_cycle.operators import Downsample


def create_noise(*shape, dtype="float32"):
    return np.random.default_rng(0).uniform(1, 100, shape).astype(dtype)


def write_netcdf(path, dimensions, values, attributes=None, **options):
    xr.Dataset({"rain": (dimensions, values, attributes)}).to_netcdf(path, **options)
    return path


@pytest.fixture(autouse=True)
def use_small_blocks(monkeypatch):
    monkeypatch.setattr(decoding, "_BLOCK_VALUES", 20)
    monkeypatch.setattr(nifti, "_MAX_RESIDENT_VALUES", 20)
    monkeypatch.setattr(tiff, "_MAX_RESIDENT_VALUES", 20)


@pytest.mark.parametrize(
    ("dimensions", "axes", "expected_axes", "arrange"),
    [
        (("time", "lat", "lon"), None, "YX", lambda v: v),
        (("lat", "lon", "time"), None, "YX", lambda v: v.transpose(2, 0, 1)),
        (("time", "row", "column"), None, "YX", lambda v: v),
        (("y", "x"), None, "YX", lambda v: v[None]),
        (("depth", "lat", "lon"), None, "ZYX", lambda v: v[None]),
        (("depth", "lat", "lon"), "YX", "YX", lambda v: v),
        (("time", "lat", "lon"), "ZYX", "ZYX", lambda v: v[None]),
        (("time", "depth", "lat", "lon"), "YX", "YX", lambda v: v.reshape(-1, 8, 10)),
        (("time", "band", "y", "x"), None, "YXC", lambda v: v.transpose(0, 2, 3, 1)),
        (("time", "band", "y", "x"), "CYX", "CYX", lambda v: v),
        (("time", "station"), None, "F", lambda v: v),
        (("time", "lead"), "XC", "XC", lambda v: v[None]),
        (("time",), "X", "X", lambda v: v[None]),
    ],
)
def test_netcdf_dimensions_become_cases_and_axes(
    tmp_path, dimensions, axes, expected_axes, arrange
):
    values = create_noise(*(4, 6, 8, 10)[-len(dimensions) :])
    path = write_netcdf(tmp_path / "a.nc", dimensions, values)
    targets = data.read_pairs(path, path, axes=axes).targets
    assert str(targets.axes) == expected_axes
    np.testing.assert_array_equal(targets.array[:], arrange(values), strict=True)


def test_netcdf_single_level_is_dropped(tmp_path):
    write_netcdf(tmp_path / "a.nc", ("time", "zlev", "lat", "lon"), create_noise(1, 1, 4, 6))
    assert data.read(tmp_path).array.shape == (1, 4, 6)


def test_netcdf_is_unpacked_and_every_kind_of_missing_value_is_nan(tmp_path):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("x", 4)
        packed = file.createVariable("packed", "i2", "x", fill_value=-1)
        packed[:] = [-1, 0, 200, 201]
        packed.setncatts({"scale_factor": 0.05, "add_offset": 7.0, "valid_max": np.int16(200)})
        file.createVariable("unwritten", "f4", "x")[:2] = [1, 2]
    packed, unwritten = (
        data.read(f"{tmp_path}/a.nc:{n}").array[0] for n in ("packed", "unwritten")
    )
    np.testing.assert_allclose(packed, [np.nan, 7, 17, np.nan])
    np.testing.assert_array_equal(unwritten, [1, 2, np.nan, np.nan])


def test_netcdf_variables_are_selected_by_name(tmp_path):
    u, dimensions = create_noise(3, 4, 6), ("time", "y", "x")
    fields = {"u": (dimensions, u, {"units": "m/s"}), "wind": (dimensions, -u, {"units": "m/s"})}
    xr.Dataset(fields).to_netcdf(tmp_path / "a.nc")
    xr.Dataset(fields).to_netcdf(tmp_path / "a.nc", "a", group="model")
    for source in (f"{tmp_path}/a.nc:wind", f"{tmp_path}:wind", f"{tmp_path}/a.nc:model/wind"):
        np.testing.assert_array_equal(data.read(source).array[:], -u)
    source = data.read(f"{tmp_path}/a.nc:wind,u")
    assert (str(source.axes), source.units) == ("YXC", "m/s")
    np.testing.assert_array_equal(source.array[:], np.stack([-u, u], axis=-1))
    with pytest.raises(ValueError, match=r"a\.nc: select a variable .*:NAME.* u, wind"):
        data.read(tmp_path / "a.nc")
    with pytest.raises(ValueError, match=r"no variable named 'wnd'\. Did you mean wind"):
        data.read(f"{tmp_path}/a.nc:wnd")


def test_netcdf_files_of_a_directory_are_concatenated_and_must_share_units(tmp_path):
    values, dimensions = create_noise(5, 4, 6), ("time", "y", "x")
    write_netcdf(tmp_path / "2020.nc", dimensions, values[:2], {"units": "mm"})
    write_netcdf(tmp_path / "2021.nc", dimensions, values[2:].astype(float), {"units": "mm"})
    (tmp_path / "overview.png").write_text("unrelated")
    np.testing.assert_array_equal(data.read(tmp_path).array[:], values)
    write_netcdf(tmp_path / "2022.nc", dimensions, values, {"units": "m"})
    with pytest.raises(ValueError, match=r"2020\.nc with .* mm .*2022\.nc with .* m "):
        data.read(tmp_path)


def test_nifti_is_one_scaled_volume_or_its_slices(tmp_path):
    volume = create_noise(6, 8, 4, dtype="int16")
    image = nibabel.Nifti1Image(volume, np.eye(4))
    image.header.set_slope_inter(0.5, -3)
    nibabel.save(image, tmp_path / "head.nii.gz")
    source = data.read(tmp_path / "head.nii.gz")
    assert (str(source.axes), source.names) == ("ZYX", ["head"])
    np.testing.assert_array_equal(source.array[0], volume / 2 - 3)
    slices = data.read(tmp_path, axes="YX").array[:]
    np.testing.assert_array_equal(slices, np.moveaxis(volume / 2 - 3, 2, 0))


def test_complex_nifti_is_slices_for_a_model_whose_channels_are_its_parts(tmp_path):
    volume = create_noise(6, 8, 3) * np.complex64(1 + 2j)
    nibabel.save(nibabel.Nifti1Image(volume, np.eye(4)), tmp_path / "kspace.nii")
    slices = data.read(tmp_path, axes="YXC").array[:]
    np.testing.assert_array_equal(slices, np.moveaxis(volume, 2, 0), strict=True)


@pytest.mark.parametrize("frame_count", [1, 3])
def test_nifti_time_counts_cases(tmp_path, frame_count):
    series = create_noise(6, 8, 4, frame_count)
    nibabel.save(nibabel.Nifti1Image(series, np.eye(4)), tmp_path / "bold.nii")
    np.testing.assert_array_equal(data.read(tmp_path).array[:], np.moveaxis(series, 3, 0))


def test_hdf5_dataset_is_selected_and_follows_the_rules_for_arrays(tmp_path):
    values = create_noise(6, 8, 20, dtype=">i2")
    values[-1, 0, 0] = -7
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["scan/raw"], file["targets"] = values, values[:3]
        file["scan/raw"].attrs.update({"_FillValue": -7, "units": np.bytes_("K")})
    source = data.read(f"{tmp_path}/a.h5:/scan/raw")
    np.testing.assert_array_equal(source.array[:], np.where(values == -7, np.nan, values))
    assert source.units == "K"
    pairs = data.read_pairs(tmp_path / "a.h5", operator=Downsample(2), axes="ZYX")
    np.testing.assert_array_equal(pairs.targets.array[:], values[None, :3])
    with pytest.raises(ValueError, match=r"select a dataset.*scan/raw, targets"):
        data.read(tmp_path / "a.h5", "measurements")


@pytest.mark.parametrize(
    ("options", "unit"),
    [
        ({"imagej": True, "byteorder": ">"}, "µm"),
        ({"imagej": True, "compression": "zlib"}, "µm"),
        ({"ome": True}, "nm"),
    ],
)
def test_tiff_stack_is_streamed_with_its_pixel_size(tmp_path, options, unit):
    stack = create_noise(5, 2, 6, 8, dtype="uint16")
    imagej = {"spacing": 2.0, "unit": "\\u00B5m"}
    ome = {f"PhysicalSize{axis}": step for axis, step in zip("ZYX", (2, 0.5, 0.25), strict=True)}
    ome |= {f"{key}Unit": unit for key in ome}
    metadata = {"axes": "ZCYX"} | (ome if "ome" in options else imagej)
    tifffile.imwrite(tmp_path / "a.tif", stack, resolution=(4, 2), metadata=metadata, **options)
    source = data.read(tmp_path / "a.tif")
    np.testing.assert_array_equal(source.array[0], np.moveaxis(stack, 1, -1), strict=True)
    assert source.metadata[0].spacing == {"z": (2, unit), "y": (0.5, unit), "x": (0.25, unit)}


WRITERS = {
    "classic.nc": lambda p, v: write_netcdf(p, ("z", "y", "x"), v, format="NETCDF3_CLASSIC"),
    "a.nc": lambda p, v: write_netcdf(p, ("z", "y", "x"), v),
    "a.nii": lambda p, v: nibabel.save(nibabel.Nifti1Image(v, np.eye(4)), p),
    "a.nii.gz": lambda p, v: nibabel.save(nibabel.Nifti1Image(v, np.eye(4)), p),
    "a.h5": lambda p, v: h5py.File(p, "w").create_dataset("a", data=v).file.close(),
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("fraction", [0.002, 0.9])
def test_truncated_file_is_named(tmp_path, name, fraction):
    WRITERS[name](path := tmp_path / name, create_noise(8, 16, 16))
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(ValueError, match=f"{name} is truncated"):
        data.read(path)
