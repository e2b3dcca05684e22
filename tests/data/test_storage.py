import errno
import multiprocessing
import operator
import subprocess
import sys

import numpy as np
import pytest

from keras_cycle.data import storage


@pytest.mark.parametrize("key", [3, np.s_[5:90, 1], np.arange(100)[::-1], np.arange(100) % 3 == 0])
def test_disk_array_indexes_like_an_array_in_memory(key):
    values, file = np.arange(300, dtype=">u2").reshape(100, 3), storage.TemporaryArrayFile()
    file.append(np.ones(7, "uint8"))
    np.testing.assert_array_equal(file.append(values)[key], values[key], strict=True)


def test_temporary_disk_array_is_readable_in_a_forkserver_worker():
    array = storage.TemporaryArrayFile().append(np.arange(12).reshape(4, 3))
    with multiprocessing.get_context("forkserver").Pool(1) as pool:
        assert pool.apply(operator.getitem, (array, 2)).tolist() == [6, 7, 8]


def test_atomic_write_keeps_original_and_removes_temporary_file_on_error(tmp_path):
    path = tmp_path / "result"
    path.write_text("original")
    with pytest.raises(OSError, match="result: No space"), storage.atomic_write(path) as temporary:
        temporary.write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["original"]


def test_concurrent_atomic_writes_do_not_share_a_temporary_file(tmp_path):
    path = tmp_path / "result.npz"
    with storage.atomic_write(path) as first:
        first.write_text("first")
        with storage.atomic_write(path) as second:
            second.write_text("second")
        assert path.read_text() == "second"
    assert [file.read_text() for file in tmp_path.iterdir()] == ["first"]


@pytest.mark.parametrize("target_exists", [True, False])
def test_atomic_write_follows_a_symbolic_link(tmp_path, target_exists):
    link, target = tmp_path / "link", tmp_path / "store" / "target"
    target.parent.mkdir()
    if target_exists:
        target.write_text("stale")
    link.symlink_to(target)
    with storage.atomic_write(link) as temporary:
        temporary.write_text("new")
    assert link.is_symlink() and target.read_text() == "new"


def test_remove_stale_temporary_files_keeps_other_files(tmp_path):
    with storage.atomic_write(tmp_path / "model.keras") as temporary:
        temporary.write_text("complete")
    temporary.write_text("left by a killed writer")
    (tmp_path / ".hidden").touch()
    storage.remove_stale_temporary_files(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == [".hidden", "model.keras"]


def test_replacing_a_file_that_is_being_read_is_retried(tmp_path, monkeypatch):
    # A mock of Windows, which refuses while another process has the destination open.
    errors, replace = [PermissionError()] * 2, type(tmp_path).replace

    def replace_when_closed(path, destination):
        if errors:
            raise errors.pop()
        replace(path, destination)

    monkeypatch.setattr(storage, "_REPLACE_RETRY_SECONDS", (0, 0))
    monkeypatch.setattr(type(tmp_path), "replace", replace_when_closed)
    with storage.atomic_write(tmp_path / "result") as temporary:
        temporary.write_text("new")
    assert (tmp_path / "result").read_text() == "new"


@pytest.mark.skipif(sys.platform == "win32", reason="It sets a POSIX resource limit.")
def test_failed_temporary_file_names_its_directory_and_prints_nothing_more(tmp_path):
    script = f"""
import pathlib, resource, numpy
from keras_cycle.data import storage
resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10))
try:
    storage.TemporaryArrayFile(pathlib.Path({str(tmp_path)!r})).append(numpy.zeros(9))
except OSError as error:
    print(error)
"""
    result = subprocess.run([sys.executable, "-B", "-c", script], capture_output=True, text=True)
    expected = f"Cannot write a temporary file in {tmp_path}: File too large\n"
    assert (result.stdout, result.stderr) == (expected, "")
