import numpy as np
import pytest
import tifffile
from PIL import Image

from keras_cycle.operators import (
    Blur,
    Compose,
    Downsample,
    Fourier,
    Mask,
    Matrix,
    PSFBlur,
    Radon,
    parsing,
    serialization,
)

USER_SOURCE = """
from keras_cycle.operators import Downsample, Operator

class Square(Operator):
    def forward(self, targets):
        return targets**2
"""


@pytest.fixture(autouse=True)
def create_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("my mask.npy", np.tri(4, dtype=bool))
    Image.fromarray(255 * np.tri(4, dtype=np.uint8)).save("mask.png")
    tifffile.imwrite("psf.tif", np.float32([[0.5, 1], [0, 2.5]]))
    np.save("rows.npy", np.tri(2, 16))
    np.save("objects.npy", np.array([{}]))
    (tmp_path / "own.py").write_text(USER_SOURCE)
    (tmp_path / "two.py").write_text(USER_SOURCE + "a = Square()\nb = Square(noise=2)")
    (tmp_path / "broken.py").write_text("1 / 0")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("downsample:4", Downsample(4)),
        ("Downsample:2, noise=0.5", Downsample(2, 0.5)),
        ("downsample:4x1", Downsample((4, 1))),
        ("blur:1.5,noise=1e-2", Blur(1.5, 0.01)),
        ("blur:psf.tif,poisson_gain=2,noise=1", PSFBlur([[1, 2], [0, 5]], 1, 2)),
        ("fourier:my mask.npy,noise=1", Fourier(np.tri(4), 1)),
        ("radon:3,poisson_gain=0.5", Radon(3, poisson_gain=0.5)),
        ("blur:1 | downsample:2,noise=1", Compose(Blur(1), Downsample(2, 1))),
        ("mask:my mask.npy", Mask(np.tri(4))),
        ("mask:mask.png,noise=1", Mask(np.tri(4), 1)),
        ("matrix:rows.npy,noise=2", Matrix(np.tri(2, 16), 2)),
    ],
)
def test_operator_round_trips_through_text_and_arrays(text, expected):
    targets = np.random.default_rng(0).random((3, 4, 4))
    parsed = parsing.parse(*text.split("|"))
    for operator in (parsed, serialization.from_arrays(serialization.to_arrays(parsed))):
        np.testing.assert_array_equal(operator(targets, seed=0), expected(targets, seed=0))


def test_arrays_keep_bound_axes():
    restored = serialization.from_arrays(serialization.to_arrays(Downsample(2).with_axes("CX")))
    np.testing.assert_array_equal(restored([[[1, 3], [2, 6]]]), [[[2], [4]]])


def test_user_file_is_loaded_and_never_stored():
    operator = parsing.parse("own.py")
    assert operator([[3.0]]) == 9
    assert serialization.from_arrays(serialization.to_arrays(operator)) is None
    assert parsing.parse("own.py,noise=0.5").noise == 0.5
    assert parsing.parse("two.py:b").noise == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("downsampel:2", "Did you mean downsample"),
        ("downsample", "downsample:FACTOR"),
        ("downsample:2.5", "downsample:FACTOR"),
        ("downsample:4x", "downsample:FACTOR"),
        ("downsample:1x1", "not all 1"),
        ("blur:1,noise=lots", "must be a number"),
        ("blur:wide", "blur:SIGMA or blur:PSF_FILE"),
        ("fourier:my mask.npy,poisson_gain=1", "takes no poisson_gain"),
        ("radon:0", "1 or more"),
        ("mask:absent.npy", "absent.npy"),
        ("matrix:objects.npy", "Python objects"),
        ("absent.py", "does not exist"),
        ("broken.py", "ZeroDivisionError"),
        ("two.py", "two.py:NAME"),
        ("own.py,noise=-1", "standard deviation"),
    ],
)
def test_invalid_text_raises_value_error(text, message):
    with pytest.raises(ValueError, match=message):
        parsing.parse(text)
