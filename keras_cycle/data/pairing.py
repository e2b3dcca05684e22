"""Matches the files of two directories by name: `a.tif` with `a.png`, or `a_hr` with `a_lr`."""

import dataclasses
import os
import string

import numpy as np

from keras_cycle.data.sources import Source, get_stem
from keras_cycle.data.storage import DiskArray, TemporaryArrayFile


def sort_like(source: Source, reference: Source) -> Source:
    """Returns `source` with its files in the order of their matches in `reference`.

    Raises:
        ValueError: If a file has no match, or the numbers of cases differ.
    """
    keys, reference_keys = _compute_keys(source, reference)
    if keys != reference_keys and sorted(keys) == sorted(reference_keys):
        indices = {key: index for index, key in enumerate(keys)}
        source = _reorder_files(source, [indices[key] for key in reference_keys])
    require_matching_cases(reference, source)
    return source


def require_matching_cases(targets: Source, measurements: Source) -> None:
    """Raises `ValueError` unless each case of `targets` has its measurement at the same index."""
    target_keys, measurement_keys = _compute_keys(targets, measurements)
    unmatched = [
        (metadata.path, other.label)
        for source, keys, other, other_keys in (
            (targets, target_keys, measurements, set(measurement_keys)),
            (measurements, measurement_keys, targets, set(target_keys)),
        )
        for metadata, key in zip(source.metadata, keys, strict=False)
        if key not in other_keys
    ]
    if unmatched:
        (path, label), *rest = unmatched
        examples = ", ".join(str(path) for path, _ in rest[:3]) + ", ..." * (len(rest) > 3)
        raise ValueError(
            f"Directories pair by file stem, and {path} has no match in {label}."
            + (f" Also unmatched ({len(rest)}): {examples}" if rest else "")
        )
    if target_keys != measurement_keys:
        raise ValueError(
            f"The files of {targets.label} and {measurements.label} must sort in the same order: "
            "give them the same stems."
        )
    counts = [(len(targets), targets.label, len(measurements), measurements.label)]
    if target_keys:
        files = zip(targets.metadata, measurements.metadata, strict=True)
        counts += [(a.case_count, str(a.path), b.case_count, str(b.path)) for a, b in files]
    for target_count, target_label, count, label in reversed(counts):
        if target_count != count:
            raise ValueError(
                f"Each target needs one measurement. Received: {target_count} cases in "
                f"{target_label}, and {count} in {label}"
            )


def _compute_keys(first: Source, second: Source) -> tuple[list[str], list[str]]:
    """Returns the names by which each side's files pair, or none if cases pair by index."""
    stems, other_stems = ([get_stem(m.path) for m in s.metadata] for s in (first, second))
    is_by_file = all(len(s.metadata) > 1 or s.files for s in (first, second))
    if not is_by_file or len(stems) + len(other_stems) <= 2:
        return [], []
    keys, other_keys = _remove_common_ending(stems), _remove_common_ending(other_stems)
    if len(set(keys) & set(other_keys)) > len(set(stems) & set(other_stems)):
        return keys, other_keys
    return stems, other_stems


def _remove_common_ending(stems: list[str]) -> list[str]:
    """No number is cut, so that `01_hr` and `11_hr` do not pair with `02_lr` and `12_lr`."""
    reversed_ending = os.path.commonprefix([stem[::-1] for stem in stems])  # noqa: RUF071
    length = len(reversed_ending.rstrip(string.digits))
    return [stem[: len(stem) - length] for stem in stems]


def _reorder_files(source: Source, order: list[int]) -> Source:
    starts = np.cumsum([0, *(metadata.case_count for metadata in source.metadata)]).tolist()
    values = source.values
    if isinstance(values, list):
        values = [case for index in order for case in values[starts[index] : starts[index + 1]]]
    else:
        assert isinstance(values, DiskArray) and isinstance(values.backing_file, TemporaryArrayFile)
        parts = [values.select_cases(starts[index], starts[index + 1]) for index in order]
        copies = [values.backing_file.append_copy(part, values.dtype) for part in parts]
        values = copies[0].reshape(*values.shape)
    return dataclasses.replace(
        source,
        values=values,
        files=[source.files[index] for index in order] if source.files else (),
        metadata=[source.metadata[index] for index in order],
    )
