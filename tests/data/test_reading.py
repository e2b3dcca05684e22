import errno
import gzip
import os
import pickle
import struct
import sys
import tempfile
import unittest.mock
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from keras_cycle import data
from keras_cycle.data.formats import errors, idx
from keras_cycle.operators import Downsample

pytestmark = pytest.mark.filterwarnings("ignore:<tifffile.TiffWriter.write> data with shape")
deterministic = settings(max_examples=40, deadline=None, derandomize=True)
sides = st.integers(7, 12)


def create_noise(shape, dtype="uint16"):
    maximum = np.iinfo(dtype).max if np.dtype(dtype).kind in "iu" else 1e4
    return np.random.default_rng(0).uniform(0, maximum, shape).astype(dtype)


def encode_idx(values):
    return struct.pack(f">HBB{values.ndim}I", 0, 8, values.ndim, *values.shape) + values.tobytes()


@deterministic
@given(
    st.lists(st.integers(1, 5), min_size=2, max_size=4),
    st.sampled_from(["uint8", "uint16", ">u2", "int32", "float16", "float32", ">f8"]),
    st.sampled_from(["a.npy", "é b.NPY", "a.npz"]),
    st.sampled_from("CF"),
)
def test_arrays_keep_shape_dtype_and_values(shape, dtype, name, order):
    values = np.asarray(create_noise(shape, dtype), order=order)
    with tempfile.TemporaryDirectory() as directory:
        with Path(directory, name).open("wb") as file:
            (np.savez_compressed if name.endswith("z") else np.save)(file, values)
        np.testing.assert_array_equal(
            data.read(Path(directory, name)).array[:], values, strict=True
        )


@deterministic
@given(
    st.lists(st.tuples(sides, sides), min_size=1, max_size=3),
    st.sampled_from([(), (2,), (3,), (4,), (5,)]),
    st.sampled_from(["uint8.png", "uint16.PNG", "uint16.tif", "int16.TIFF", "float32.tif"]),
)
def test_image_directories_keep_shape_bit_depth_and_values(sizes, channels, kind):
    dtype, suffix = kind.split(".")
    is_png = suffix.lower() == "png"
    images = [
        create_noise((*size, *(min(c, 4) if is_png else c for c in channels)), dtype)
        for size in sizes
    ]
    with tempfile.TemporaryDirectory() as directory:
        for index, image in enumerate(images):
            path = Path(directory, f"scène {index}.{suffix}")
            if is_png:
                path.write_bytes(imagecodecs.png_encode(image))
            else:
                tifffile.imwrite(path, image)
        for unrelated in (".DS_Store", "notes.txt", "._scène 0.png", "Thumbs.db", "viewer.idx"):
            Path(directory, unrelated).write_text("unrelated")
        source = data.read(directory)
    assert source.names == [f"scène {index}" for index in range(len(images))]
    for case, image in enumerate(images):
        np.testing.assert_array_equal(source.values[case][:], image, strict=True)


def test_idx_directory_has_published_test_files_last_and_no_duplicates(tmp_path):
    train, test = create_noise((30, 28, 28), "uint8"), 255 - create_noise((5, 28, 28), "uint8")
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(encode_idx(train)))
    (tmp_path / "train-images.idx3-ubyte").write_bytes(encode_idx(train))
    (tmp_path / "t10k-images-idx3-ubyte").write_bytes(encode_idx(test))
    (tmp_path / "train-labels-idx1-ubyte").write_bytes(encode_idx(train[:, 0, 0]))
    dataset = data.split(data.read_pairs(tmp_path, operator=Downsample(2)))
    assert (dataset.epoch_size, len(dataset.validation)) == (24, 3)
    pooled = test.reshape(5, 14, 2, 14, 2).mean(axis=(2, 4))
    np.testing.assert_array_equal(dataset.test.targets[:], pooled)
    assert dataset.test.measurements.shape == (5, 7, 7)
    assert "--pool 2" in " ".join(dataset.notes)
    full = data.split(data.read_pairs(tmp_path, operator=Downsample(2), pool=1))
    np.testing.assert_array_equal(full.test.targets[:], test)


@pytest.fixture
def mock_download(monkeypatch, tmp_path):
    """Replaces Keras's download, and the directory of the installed copy with `tmp_path`."""
    download = unittest.mock.Mock(side_effect=Exception("URL fetch failure"))
    keras = unittest.mock.Mock(**{"datasets.fashion_mnist.load_data": download})
    monkeypatch.setitem(sys.modules, "keras", keras)
    monkeypatch.setattr(idx, "FASHION_MNIST_DIRECTORY", tmp_path)
    return download


@pytest.mark.parametrize("is_installed", [True, False])
def test_fashion_mnist_is_downloaded_only_if_not_installed(mock_download, tmp_path, is_installed):
    images = create_noise((12, 28, 28), "uint8")
    mock_download.side_effect = [((images[:9], None), (images[9:], None))]
    if is_installed:
        for name, part in {"train": images[:9], "t10k": images[9:]}.items():
            (tmp_path / f"{name}-images-idx3-ubyte.gz").write_bytes(gzip.compress(encode_idx(part)))
    pairs = data.read_pairs("fashion-mnist", operator=Downsample(2))
    assert (pairs.pool, pairs.targets.test_case_count) == (2, 3)
    np.testing.assert_array_equal(pairs.targets.array, images)
    assert mock_download.called != is_installed


def test_failed_fashion_mnist_download_names_the_alternatives(mock_download):
    with pytest.raises(ValueError, match=r"could not be downloaded.*directory of its IDX"):
        data.read("fashion-mnist")


@pytest.mark.parametrize("name", ["a.npy", "a.npz:x", "a.tif", "images"])
def test_unreadable_directory_raises_permission_error(monkeypatch, tmp_path, name):
    # A mock, because permissions do not apply to the root user.
    def stat(path, **arguments):
        raise PermissionError(errno.EACCES, "Permission denied", str(path))

    with monkeypatch.context() as patch, pytest.raises(PermissionError, match=name):
        patch.setattr(os, "stat", stat)
        data.read(tmp_path / name)


def test_directory_of_stacks_is_volumes_or_all_their_slices(tmp_path):
    stacks = [create_noise((depth, 9, 8)) for depth in (5, 6)]
    for stack in stacks:
        tifffile.imwrite(tmp_path / f"{len(stack)}.tif", stack)
    assert data.read(tmp_path, axes="ZYX").shapes.tolist() == [[5, 9, 8], [6, 9, 8]]
    np.testing.assert_array_equal(data.read(tmp_path, axes="YX").array[:], np.concatenate(stacks))


def test_npz_file_is_recognised_under_another_suffix(tmp_path):
    with (tmp_path / "signal.dat").open("wb") as file:
        np.savez(file, signal=np.eye(3))
    np.testing.assert_array_equal(data.read(tmp_path / "signal.dat").array, np.eye(3))


def test_npz_array_is_selected_by_name_or_role(tmp_path):
    np.savez(tmp_path / "a.npz", targets=np.eye(3), measurements=np.tri(3), other=np.ones((2, 2)))
    np.testing.assert_array_equal(data.read(tmp_path / "a.npz", "measurements").array, np.tri(3))
    assert len(data.read(f"{tmp_path}/a.npz:other")) == 2
    np.testing.assert_array_equal(data.read_pairs(tmp_path / "a.npz").measurements.array, np.tri(3))
    with pytest.raises(ValueError, match="targets, measurements, other"):
        data.read(tmp_path / "a.npz", "draws")


WRITERS = {
    "a.npy": np.save,
    "a.npz": np.savez,
    "a.tif": tifffile.imwrite,
    "a.png": lambda path, image: Image.fromarray(image).save(path),
    "a.jpg": lambda path, image: Image.fromarray(image).save(path),
    "a-idx2-ubyte": lambda path, image: path.write_bytes(encode_idx(image)),
    "a-idx2-ubyte.gz": lambda path, image: path.write_bytes(gzip.compress(encode_idx(image))),
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize(("fraction", "cause"), [(0, "empty"), (0.002, "trunc"), (0.6, "trunc")])
def test_empty_or_truncated_file_is_named(tmp_path, name, fraction, cause):
    path = tmp_path / name
    WRITERS[name](path, create_noise((64, 64), "uint8"))
    content = path.read_bytes()
    path.write_bytes(content[: int(fraction * len(content))])
    with pytest.raises(ValueError, match=f"{name} is {cause}"):
        data.read(path)


@pytest.mark.parametrize("name", ["objects.npy", "objects.npz", "pickle.npy", "pickle.pkl"])
def test_pickles_are_refused_and_never_run(tmp_path, name):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    if name.startswith("pickle"):
        (tmp_path / name).write_bytes(pickle.dumps(Touch()))
    else:
        (np.save if name.endswith("y") else np.savez)(tmp_path / name, np.array([Touch()]))
    with pytest.raises(ValueError, match=r"pickle[ds] .*never loaded"):
        data.read(tmp_path / name)
    assert not (tmp_path / "ran").exists()


def test_oversized_npz_is_refused_from_its_header(tmp_path, monkeypatch):
    monkeypatch.setattr(errors, "MAX_UNPACKED_BYTES", 1000)
    np.savez_compressed(tmp_path / "a.npz", np.zeros(1000))
    with pytest.raises(ValueError, match=r"too large.*\.npy file streams"):
        data.read(tmp_path / "a.npz")


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({}, "holds no PNG"),
        (
            {"a.tif": create_noise((8, 8)), "b.tif": create_noise((8, 8), "uint8")},
            "uint16.*b.tif.*uint8",
        ),
        (
            {"a.tif": create_noise((8, 8)), "b.tif": create_noise((8, 8, 3))},
            "1 channel .*b.tif.*3 channels",
        ),
        ({"a.tif": create_noise((8, 8)), "a.tiff": create_noise((8, 8))}, "unique file stem"),
        ({"a.tif": create_noise((6, 8, 8))}, "slices, frames or channels"),
    ],
)
def test_ambiguous_directory_is_refused_with_the_cause(tmp_path, files, cause):
    for name, image in files.items():
        tifffile.imwrite(tmp_path / name, image)
    with pytest.raises(ValueError, match=cause):
        data.read(tmp_path)
