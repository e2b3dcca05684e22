"""Writes TensorBoard's event files alike on every backend. Keras's callback needs TensorFlow."""

import io
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from keras_cycle.data.storage import wrap_write_errors

_BINS = 40


class EventFile:
    """A new event file in `directory`. It is open only while written, so a kill loses nothing."""

    def __init__(self, directory: str | Path, suffix: str) -> None:
        self.path = Path(directory).expanduser() / f"events.out.tfevents.{time.time_ns()}.{suffix}"
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._append(file_version="brain.Event:2")

    def write(self, step: int, entries: Mapping[str, float | np.ndarray | Image.Image]) -> None:
        """Writes numbers as scalars, arrays as histograms and pictures as images."""
        values = [
            Summary.Value(tag=tag, **_create_value_fields(entry)) for tag, entry in entries.items()
        ]
        self._append(step=step, summary=Summary(value=values))

    def write_hparams(self, name: str, settings: Mapping[str, Any]) -> None:
        """Makes the directory a row of TensorBoard's hparams table, beside its latest scalars."""
        plain = {key: "none" if value is None else value for key, value in settings.items()}
        self._append(summary=hparams_pb(plain, trial_id=name))

    def _append(self, **fields: Any) -> None:
        with wrap_write_errors(self.path), self.path.open("ab") as file:
            RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())


def _create_value_fields(entry: float | np.ndarray | Image.Image) -> dict[str, Any]:
    if isinstance(entry, Image.Image):
        encoded = io.BytesIO()
        entry.save(encoded, "PNG")
        size = {"height": entry.height, "width": entry.width}
        return {"image": Summary.Image(encoded_image_string=encoded.getvalue(), **size)}
    if np.ndim(entry):
        return {"histo": _create_histogram(np.ravel(entry).astype(float))}
    return {"simple_value": float(entry)}


def _create_histogram(values: np.ndarray) -> HistogramProto:
    counts, edges = np.histogram(values, _BINS)
    return HistogramProto(
        min=edges[0],
        max=edges[-1],
        num=values.size,
        sum=values.sum(),
        sum_squares=values @ values,
        bucket_limit=edges[1:].tolist(),
        bucket=counts.tolist(),
    )
