"""CSV files as spreadsheets, pandas and NumPy save them."""

import numpy as np
import pandas as pd
import pytest

from keras_cycle import data
from keras_cycle.data.formats import tables
from keras_cycle.data.reading import read_labels

CLEAN = "mass,température\n1234.5,-0.25\n7,1.125\n0.5,3\n"
VALUES = [[1234.5, -0.25], [7, 1.125], [0.5, 3]]
VARIANTS = {
    "clean": CLEAN.encode(),
    "byte order mark and CRLF": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "Windows-1252": CLEAN.encode("cp1252"),
    "UTF-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ",").encode(),
    "sep line": f"sep=;\n{CLEAN.replace(',', ';')}".encode(),
    "title and empty rows": f"Run 7,\n,\n{CLEAN},\n\n".encode(),
    "row of units": CLEAN.replace("\n", "\nkg,K\n", 1).encode(),
    "empty columns": CLEAN.replace("\n", ",,\n").encode(),
    "spaces and a minus sign": CLEAN.replace(",", " , ").replace("-", "\u2212").encode(),
    "NumPy's header": f"# {CLEAN}".encode(),
    "pandas's index": pd.DataFrame(VALUES, columns=["mass", "température"]).to_csv().encode(),
}


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "_CELLS_PER_CHUNK", 4)
    return tmp_path / "a.csv"


@pytest.mark.parametrize("variant", VARIANTS)
def test_variant_reads_as_the_clean_file(path, variant):
    path.write_bytes(VARIANTS[variant])
    source = data.read(path)
    assert (source.array[:].tolist(), source.variable_names) == (VALUES, ("mass", "température"))


@pytest.mark.parametrize("preamble", ["", "sep=,\n", "Title,\n", "0,1\n"])
def test_file_without_names_keeps_its_first_row(path, preamble):
    path.write_text(preamble + CLEAN.split("\n", 1)[1])
    assert data.read(path).array[:].tolist() == VALUES


def test_empty_and_nan_cells_are_missing(path):
    path.write_text("a,b\n,1\n2,#N/A\n")
    np.testing.assert_array_equal(data.read(path).array[:], [[np.nan, 1], [2, np.nan]])
    path.write_text("ecg\nNaN\n2\n")
    np.testing.assert_array_equal(data.read(path).array[:], [[np.nan], [2]])


def test_columns_and_group_labels_are_selected_by_name(path):
    path.write_text('patient,"dose, mg",b\nP1,1,2\nP2,3,4\n')
    assert data.read(f"{path}:dose, mg").array[:].tolist() == [[1], [3]]
    assert read_labels(f"{path}:patient").tolist() == ["P1", "P2"]


def test_one_column_is_a_signal_in_a_file_and_in_each_file_of_a_directory(path):
    path.write_text("seconds,mV\n0,1\n1,2\n2,4\n")
    signal = data.read_pairs(f"{path}:mV", f"{path}:mV", axes="X").targets
    assert signal.array[:].tolist() == [[1, 2, 4]]
    path.with_stem("b").write_text("mV\n5\n6\n")
    signals = data.read(f"{path.parent}:mV", axes="X")
    assert [case[:].tolist() for case in signals.values] == [[1, 2, 4], [5, 6]]


def test_test_data_follows_the_training_columns(path):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(12, 2)), columns=["a", "b"])
    frame[:8].to_csv(path)
    frame[8:][["b", "a"]].to_csv(test_path := path.with_stem("test"))
    pairs = data.read_pairs(path, path, test_data=test_path, test_measurements=test_path)
    np.testing.assert_allclose(pairs.test.targets.array[:], frame[8:])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('a,b\n1,2\n"1,234",3\n', "line 3, column 'a' must be a plain number.*'1,234'"),
        ("a;b\n0,5;2\n1.234;3\n", "line 3, column 'a' must be a plain number, such as 1234,5"),
        ("id,b\nP1,2\n", "column 'id' .* select other columns"),
        ("a\n#DIV/0!\n2\n", "line 2, column 'a' .*#DIV/0!"),
        ("a\nabout 1\n2\n", "line 2 could be the name of the column, or a malformed value"),
        ("a,b\n1,2\n3,4\n5\n", "must have 2 cells. Received: 1 in line 4"),
        ("ecg\n0,5\n1,25\n", "two integers, or one number with a decimal comma"),
        ("ecg\n1\n\n2\n", "line 3 is empty"),
        ("a,a\n1,2\n", "its own name"),
        ("a,b\n", "must hold plain numbers"),
    ],
)
def test_ambiguous_file_is_refused_with_the_cause(path, text, cause):
    path.write_text(text)
    with pytest.raises(ValueError, match=rf"a\.csv: .*{cause}"):
        data.read(path)
