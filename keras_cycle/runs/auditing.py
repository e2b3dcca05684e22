"""The audit job, for a run directory or for arrays from any sampler."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from keras_cycle import data, diagnostics
from keras_cycle.axes import AxisSpec
from keras_cycle.data.covariates import Paths, read_covariates
from keras_cycle.data.missing import are_finite_where_valid, mark_missing
from keras_cycle.data.pairing import require_matching_cases, sort_like
from keras_cycle.data.reading import read_labels
from keras_cycle.data.storage import path_exists
from keras_cycle.operators import Operator
from keras_cycle.runs.folder import RunFolder
from keras_cycle.runs.loading import load
from keras_cycle.runs.plan import AUDIT_CASES

NUM_DRAWS = 32
# The time to sample grows with the pixels: this allows 1,000 cases of 28 x 28.
_MAX_AUDIT_PIXELS = 800_000
# Patches of one image are not independent cases, so more of them would add little.
_MAX_PATCHES_PER_GROUP = 32
# A directory with one of these keeps the report of its own model.
_RECORD_NAMES = ("run.json", "search.json")


def count_pixels_per_case(cases: data.Split, axes: AxisSpec | None = None) -> int:
    """Returns a target's number of samples, pixels or voxels. A vector counts as one.

    Without `axes`, the target has the default axes for its rank.
    """
    case_shape = cases.targets.shape[1:]
    return math.prod((axes or AxisSpec.from_rank(len(case_shape))).get_spatial_shape(case_shape))


def choose_cases(
    test: data.Split, count: int | None, axes: AxisSpec | None = None, are_patches: bool = True
) -> data.Split:
    """Reads `count` test cases into memory; by default, as many as are quick to audit."""
    if count is None:
        count = min(AUDIT_CASES, max(2, _MAX_AUDIT_PIXELS // count_pixels_per_case(test, axes)))
        if are_patches and test.groups is not None:
            count = min(count, _MAX_PATCHES_PER_GROUP * len(np.unique(test.groups)))
    return test.take(count)


def audit_run(
    run: str | Path,
    out: str | Path | None = None,
    operator: Operator | None = None,
    seed: int | None = None,
    recipe: str | Path | None = None,
) -> diagnostics.Report:
    """Audits a run's model on its held-out cases, with the model's axes.

    Args:
        run: The run directory.
        out: The directory for the report; by default `run`. It may not be another run's.
        operator: A user's own operator. A built-in one is read from the run, but opening a run
            never executes code that it names.
        seed: Fixes the draws and the audit; by default the run's seed.
        recipe: As for `load`.

    Returns:
        The report, which has been saved.
    """
    run_directory = RunFolder(run)
    run_directory.read_record()
    if out is not None and Path(out).expanduser().resolve() != run_directory.path.resolve():
        _require_no_run(out)
    return audit_model(load(run_directory.path, recipe), run_directory, operator, out, seed)


def audit_model(
    model: Any,
    run_directory: RunFolder,
    operator: Operator | None,
    out: str | Path | None = None,
    seed: int | None = None,
) -> diagnostics.Report:
    """Does the work of `audit_run` for a model that is already loaded."""
    record = run_directory.read_record()
    cases, stored_operator = run_directory.read_held_out()
    measurements, targets = cases.measurements[:], cases.targets[:]
    seed = record["seed"] if seed is None else seed
    print(f"Auditing {len(cases):,} held-out cases, {NUM_DRAWS} draws each.", flush=True)
    inputs = model.pack_inputs(measurements, cases.covariates, targets)
    draws = model.sample(inputs, num_draws=NUM_DRAWS, seed=seed)
    # Latents that a case's mask removes are 0, which the latent audit would take for a fault.
    has_latents = model.has_encoder and not model.frame.has_case_masks
    if not are_finite_where_valid(draws, targets):
        raise FloatingPointError(
            f"The training of {run_directory.model} diverged: its draws are NaN or infinite."
        )
    report = diagnostics.audit(
        targets,
        draws,
        measurements,
        axes=model.axes,
        operator=operator or stored_operator,
        groups=cases.groups,
        covariates=[array[:] for array in cases.covariates],
        calibrator=model.conformal_calibrator,
        encode=model.encode if has_latents else None,
        generate=model.generate if has_latents else None,
        probe_steganography=model.encoder is not None,  # A flow encodes with its own inverse.
        title=f"{record['recipe']} in {run_directory.path.resolve().name}",
        units=record.get("metadata", {}).get("targets", {}).get("attributes", {}).get("units"),
        seed=seed,
    )
    report.save(run_directory.path if out is None else out)
    return report


def audit_files(
    targets: str,
    draws: str,
    measurements: str,
    out: str | Path,
    *,
    axes: str | AxisSpec | None = None,
    operator: Operator | None = None,
    mask: str | None = None,
    groups: str | None = None,
    baseline: str | None = None,
    covariates: Paths = None,
    fill_value: float | None = None,
    seed: int | None = None,
) -> diagnostics.Report:
    """Audits draws from any sampler, without starting a backend.

    The arguments are those of `diagnostics.audit`, with the name of a file for each array.
    `fill_value` marks missing values in any of them.

    Returns:
        The report, which has been saved in `out`. That may not be a run directory.
    """
    _require_no_run(out)
    sources = {
        "targets": data.read(targets, "targets", Path(out), axes),
        "draws": data.read(draws, "draws", Path(out)),
        "measurements": data.read(measurements, "measurements", Path(out), axes),
    }
    require_matching_cases(sources["targets"], sources["measurements"])

    def load_array(source: data.Source) -> np.ndarray:
        return np.asarray(mark_missing(source, fill_value, Path(out)).array)

    arrays = {role: load_array(source) for role, source in sources.items()}
    further_inputs = [
        load_array(sort_like(source, sources["targets"]))
        for source in read_covariates(covariates, Path(out), axes)
    ]
    estimates = None
    if baseline is not None:
        source = data.read(baseline, "baseline", Path(out), axes)
        estimates = load_array(sort_like(source, sources["targets"]))
    if arrays["targets"].shape[1:] == (1,) and arrays["draws"].ndim == 2:
        arrays["draws"] = arrays["draws"][..., None]  # Reading gave scalar targets an axis.
    report = diagnostics.audit(
        *arrays.values(),
        axes=axes,
        operator=operator,
        mask=None if mask is None else data.read_array(mask, "mask")[:],
        groups=None if groups is None else read_labels(groups),
        baseline=estimates,
        covariates=further_inputs,
        title=Path(draws).name,
        units=sources["targets"].units,
        seed=seed or 0,
    )
    report.save(out)
    return report


def _require_no_run(output_directory: str | Path) -> None:
    if any(path_exists(Path(output_directory, name).expanduser()) for name in _RECORD_NAMES):
        raise ValueError(
            "--out must not be another model's run directory, whose report would be replaced. "
            f"Received: {output_directory}"
        )
