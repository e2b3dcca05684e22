"""Resolves the axes of a source, and whether its array is many cases or a single one."""

import dataclasses

from keras_cycle.axes import AxisSpec, Shape
from keras_cycle.complex_values import is_complex, to_real_channels
from keras_cycle.data.sources import Source
from keras_cycle.data.storage import TemporaryArrayFile, iterate_chunks

_MAX_COLOR_CHANNELS = 4


def resolve_axes(source: Source, axes: str | AxisSpec | None) -> Source:
    """Returns `source` with its `axes` set: as given, as its files name them, or by default.

    Raises:
        ValueError: If `axes` does not fit the cases, or is `None` and their shape is ambiguous.
    """
    axes = source.axes if axes is None else AxisSpec(str(axes))
    if source.files and source.axes not in (None, axes):
        raise ValueError(
            f"`axes` must agree with the axes that {source.label} names, {source.axes}. "
            f"Received: {axes}"
        )
    if axes is not None and axes.spatial_rank and _lacks_case_axis(source, len(axes.letters)):
        source = _add_case_axis(source, len(axes.letters))
    case_shape = tuple(source.shapes[0].tolist())
    try:
        resolved = AxisSpec.resolve(axes, case_shape, source.label)
    except ValueError as error:
        if axes is not None or len(case_shape) != 2:
            raise
        raise ValueError(f"{error}. If the array is one colour image, give --axes YXC.") from None
    if axes is None and _looks_channels_first(case_shape):
        raise ValueError(
            f"{source.label} looks channels-first, so state its axes with --axes (`axes` in "
            f"Python): C{resolved.letters[:-1]} if it is, and otherwise {resolved}. "
            f"Received: cases of shape {case_shape}"
        )
    return dataclasses.replace(source, axes=resolved)


def derive_measurement_axes(measurements: Source, targets: Source) -> Source:
    """Returns `measurements` with its `axes` set: as its files name them, or as the targets'.

    Complex values become real channels.
    """
    if len(targets) == 1 < len(measurements) and not measurements.files and not measurements.axes:
        is_scalar = measurements.array.shape[1:] == (1,)
        measurements = _add_case_axis(measurements, len(measurements.array.shape) - is_scalar)
    case_shape = tuple(measurements.shapes[0].tolist())
    axes = measurements.axes or targets.get_axes().derive_for_rank(len(case_shape))
    channel_counts = 1, targets.get_axes().get_channel_count(targets.shapes[0])
    is_inferred = measurements.axes is None and axes.letters.endswith("C")
    if is_inferred and case_shape[-1] not in channel_counts and _looks_channels_first(case_shape):
        raise ValueError(
            f"{measurements.label} looks channels-first, but must have the axes {axes}, like its "
            f"targets. Received: cases of shape {case_shape}"
        )
    return _convert_complex(dataclasses.replace(measurements, axes=axes))


def match_trained_axes(measurements: Source, axes: AxisSpec, trained_shape: Shape) -> Source:
    """Returns `measurements` with the `axes` of a model that was trained on `trained_shape`.

    An array that holds a single measurement gets an axis of cases. A single channel may have an
    axis or not. Complex values become real channels.
    """
    if not measurements.files and measurements.axes is None:
        shape = measurements.array.shape
        if axes.letters == "F":
            if trained_shape != (1,) and shape == (*trained_shape, 1):
                measurements = _add_case_axis(measurements, rank=1)
        elif axes.spatial_rank and len(shape) <= axes.spatial_rank + 1:
            channel_count = shape[0 if axes.channel_axis == 1 else -1]
            part_count = 2 if is_complex(measurements) else 1
            has_channels = channel_count == 1 or axes.get_channel_count(trained_shape) > part_count
            if len(shape) == axes.spatial_rank or has_channels:
                measurements = _add_case_axis(measurements, len(shape))
    case_axes = axes.derive_for_rank(measurements.shapes.shape[1])
    return _convert_complex(dataclasses.replace(measurements, axes=case_axes))


def _convert_complex(source: Source) -> Source:
    """Returns `source` with complex values as real channels, converted in bounded memory."""
    if not is_complex(source):
        return source
    axes, values, file = source.get_axes(), source.values, TemporaryArrayFile()
    if isinstance(values, list):
        values = [file.append(to_real_channels(case[None], axes)[0]) for case in values]
    else:
        for chunk in iterate_chunks(len(values), values.shape[1:]):
            part = file.append(to_real_channels(values[chunk], axes))
        values = file.as_array((len(values), *part.shape[1:]), part.dtype)
    return dataclasses.replace(
        source, values=values, axes=axes.derive_for_rank(len(values[0].shape))
    )


def _add_case_axis(source: Source, rank: int) -> Source:
    """Returns the whole array of `source` as a single case of `rank` axes."""
    shape = source.array.shape[:rank]  # `from_array` gave a 1-D array a second axis, of length 1.
    metadata = [dataclasses.replace(entry, stack_rank=0) for entry in source.metadata]
    return dataclasses.replace(source, values=source.array.reshape(1, *shape), metadata=metadata)


def _lacks_case_axis(source: Source, case_rank: int) -> bool:
    if source.files or source.axes is not None:
        return False
    shape = source.array.shape
    return len(shape) == case_rank or (case_rank == 1 and shape[1:] == (1,))


def _looks_channels_first(case_shape: Shape) -> bool:
    if len(case_shape) < 3:
        return False
    first, *sides = case_shape
    if first >= min(sides):
        return False
    is_few = first <= max(_MAX_COLOR_CHANNELS, min(sides) // 4)
    return sides[-2] == sides[-1] or (sides[-1] > _MAX_COLOR_CHANNELS and is_few)
