"""The sample job: measurements in, draws and summaries out. Running it again resumes."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from keras_cycle.data import checks, layout, missing, reading, results
from keras_cycle.data.covariates import (
    Covariate,
    Paths,
    insert_static_covariates,
    list_paths,
    read_covariates,
)
from keras_cycle.data.sources import Source
from keras_cycle.data.storage import path_exists
from keras_cycle.diagnostics.summaries import Summarizer
from keras_cycle.runs import sampling_output
from keras_cycle.runs.folder import RunFolder
from keras_cycle.runs.loading import load
from keras_cycle.runs.sampling_job import SamplingJob


def sample(
    run: str | Path,
    measurements: str | Path,
    out: str | Path,
    num_draws: int = 32,
    seed: int | None = None,
    *,
    covariates: Paths = None,
    fill_value: float | None = None,
    confidence_level: float = 0.9,
    region_labels: str | Path | np.ndarray | None = None,
    exceedance_threshold: float | None = None,
    recipe: str | Path | None = None,
) -> None:
    """Writes draws and their summaries for each measurement, or resumes doing so.

    Args:
        run: A run directory or a `.keras` file.
        measurements: Anything that `keras_cycle.data.read` opens, with the axes that the model was
            trained on. A single case needs no axis of cases.
        out: A `.npz` or `.nc` file; or, for images and volumes, a directory for TIFF, NIfTI or
            NetCDF files that are named after the inputs.
        num_draws: Draws for each measurement.
        seed: Fixes the draws.
        covariates: A path or several, in the order of training. Static ones may be left out.
        fill_value: Marks missing values in the inputs. By default, that of the run's training.
        confidence_level: The level of the intervals `lower` and `upper`.
        region_labels: An integer for each value of a target, or a file of them. Adds the mean of
            each region, with its interval.
        exceedance_threshold: Adds the probability of exceeding this, for values and regions.
        recipe: As for `load`.
    """
    if num_draws < 1:
        raise ValueError(f"--num_draws must be 1 or more. Received: {num_draws}")
    reading.require_existing_source(measurements, "measurements")
    output_path, output_format = sampling_output.parse_output_path(out)
    record = _read_run_record(Path(run).expanduser())
    training_sources = record.get("source_paths") or record.get("sources", [])
    inputs = [(measurements, "the measurements themselves")]
    inputs += [(path, "the run's training data") for path in training_sources]
    inputs += [(path, "a covariate") for path in list_paths(covariates)]
    if isinstance(region_labels, str | Path):
        inputs.append((region_labels, "the region labels"))
        region_labels = np.asarray(reading.read_array(region_labels, "region_labels"))
    sampling_output.protect_inputs(output_path, inputs)

    model, metadata = load(run, recipe), record.get("metadata", {})
    if region_labels is not None and region_labels.ndim > len(model.axes.letters):
        region_labels = region_labels.squeeze()  # As with a CSV row, or a single time step.
    summarizer = Summarizer(
        num_draws,
        axes=model.axes,
        calibrator=model.conformal_calibrator,
        ood_detector=model.ood_detector,
        confidence_level=confidence_level,
        region_labels=region_labels,
        exceedance_threshold=exceedance_threshold,
    )
    fill_value = record.get("fill_value") if fill_value is None else fill_value
    source = _read_measurements(measurements, model, metadata, fill_value, scratch=output_path)
    for shape in np.unique(source.shapes[: None if source.has_mixed_sizes else 1], axis=0).tolist():
        model.check_shapes(tuple(shape))
        summarizer.check_target_shape(model.compute_target_shape(tuple(shape)))
    resolved = _read_covariates(covariates, model, source, fill_value, scratch=output_path)
    parts = sampling_output.plan_parts(
        source, model, metadata.get("targets", {}), output_path, output_format
    )
    results.warn_if_too_few_draws(num_draws)
    for note in summarizer.notes:
        print(note, flush=True)

    settings = {
        "confidence_level": confidence_level,
        "exceedance_threshold": exceedance_threshold,
        "notes": list(summarizer.notes) or None,
    }
    settings = {name: value for name, value in settings.items() if value is not None}
    job = SamplingJob(
        model, source, resolved, summarizer, num_draws, seed, settings, output_path, output_format
    )
    job.run(parts, job.compute_digest(parts, region_labels))


def _read_run_record(run: Path) -> dict[str, Any]:
    """Returns the record of a run directory, or of the one that holds a `.keras` file, if any."""
    directory = run if run.is_dir() else run.parent
    return RunFolder(directory).read_record() if path_exists(directory / "run.json") else {}


def _read_covariates(
    paths: Paths, model: Any, measurements: Source, fill_value: float | None, scratch: Path
) -> list[Covariate]:
    sources = read_covariates(paths, scratch, model.axes)
    sources = [missing.mark_missing(source, fill_value, scratch) for source in sources]
    if (packing := model.frame.packing) is None:
        insert_static_covariates(sources, [], "--covariates")
        return []
    sizes = measurements.get_spatial_shapes()
    resolved = packing.resolve_covariates(sources, len(sizes), sizes, "--covariates")
    return [covariate.match_cases(measurements) for covariate in resolved]


def _read_measurements(
    path: str | Path,
    model: Any,
    metadata: Mapping[str, Any],
    fill_value: float | None,
    scratch: Path,
) -> Source:
    """Reads the variables or columns that the model was trained on, unless `path` names others."""
    axes, shape = model.measurement_axes, tuple(model.measurement_shape)
    trained = metadata.get("measurements") or metadata.get("targets", {})
    # An image file stores a single channel without an axis.
    file_axes = axes.letters.replace("C", "") if axes.get_channel_count(shape) == 1 else axes
    source = reading.read(path, "measurements", scratch, file_axes, trained.get("names", ()))
    source = layout.match_trained_axes(
        missing.mark_missing(source, fill_value, scratch), axes, shape
    )
    if checks.scan_source(source).has_missing_values:
        missing.require_nonempty_cases(source)
        if not (model.frame.packing and model.frame.packing.incomplete_inputs[0]):
            missing.require_complete(source.values, source.label)
    trained_names = tuple(metadata.get("measurements", {}).get("names", ()))
    names = source.variable_names
    if len(trained_names) > 1 and names not in ((), trained_names):
        warnings.warn(
            f"{', '.join(names)} of {source.label} are taken, in this order, for the "
            f"{', '.join(trained_names)} that the model was trained on.",
            stacklevel=3,
        )
    trained_units = str(trained.get("attributes", {}).get("units", "")).strip()
    if trained_units and source.units not in (None, trained_units):
        warnings.warn(
            f"{source.label} has the units {source.units!r}, but the model was trained on "
            f"{trained_units!r}. Values are not converted.",
            stacklevel=3,
        )
    return source
