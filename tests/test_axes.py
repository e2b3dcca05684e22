import numpy as np
import pytest

from keras_cycle import AxisSpec


@pytest.mark.parametrize(
    ("letters", "case_shape", "expected_shape"),
    [
        ("", (), (1,)),
        ("F", (5,), (5,)),
        ("X", (5,), (5, 1)),
        ("cx", (2, 5), (5, 2)),
        ("YXS", (4, 5, 3), (4, 5, 3)),
        ("CYX", (3, 4, 5), (4, 5, 3)),
        ("ZYX", (3, 4, 5), (3, 4, 5, 1)),
        ("CZYX", (2, 3, 4, 5), (3, 4, 5, 2)),
    ],
)
def test_canonical_layout_has_channels_last_and_round_trips(letters, case_shape, expected_shape):
    axes, batch = AxisSpec(letters), np.random.default_rng(0).normal(size=(6, *case_shape))
    canonical = axes.to_canonical(batch, np)
    assert canonical.shape[1:] == axes.get_canonical_shape(case_shape) == expected_shape
    np.testing.assert_array_equal(axes.from_canonical(canonical, np), batch, strict=True)


@pytest.mark.parametrize(
    ("case_shape", "expected"), [((9,), "F"), ((9, 5), "YX"), ((9, 9, 16), "YXC")]
)
def test_resolve_uses_the_default_for_an_unambiguous_shape(case_shape, expected):
    assert AxisSpec.resolve(None, case_shape, "scans") == AxisSpec(expected)


@pytest.mark.parametrize(
    ("axes", "case_shape", "message"),
    [
        (None, (1000, 2), "scans are ambiguous.*--axes.*XC"),
        (None, (32, 32, 32), "scans are ambiguous.*--axes.*ZYX"),
        ("YX", (32, 32, 3), "one letter for each axis.*scans"),
        ("HW", (32, 32), "must be one of F, X"),
    ],
)
def test_resolve_names_what_is_wrong(axes, case_shape, message):
    with pytest.raises(ValueError, match=message):
        AxisSpec.resolve(axes, case_shape, "scans")


@pytest.mark.parametrize(
    ("letters", "rank", "expected"),
    [("CYX", 3, "CYX"), ("CYX", 2, "YX"), ("X", 2, "XC"), ("ZYX", 1, "F"), ("F", 2, "YX")],
)
def test_measurements_keep_the_spatial_axes_where_they_can(letters, rank, expected):
    assert AxisSpec(letters).derive_for_rank(rank) == AxisSpec(expected)
