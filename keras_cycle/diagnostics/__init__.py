"""Whether a sampler's posterior can be trusted. Arrays and plain callables in; no Keras.

`scores` needs only NumPy. The other names load SciPy and scikit-learn, so they load on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

from keras_cycle.diagnostics.estimate import Estimate
from keras_cycle.diagnostics.scoring import scores

if TYPE_CHECKING:
    from keras_cycle.diagnostics.auditing import audit
    from keras_cycle.diagnostics.baselines import Baseline
    from keras_cycle.diagnostics.conformal import ConformalCalibrator
    from keras_cycle.diagnostics.latent.auditing import LatentReport, audit_latents
    from keras_cycle.diagnostics.ood import OODDetector
    from keras_cycle.diagnostics.report.report import Report
    from keras_cycle.diagnostics.statistics.findings import Finding
    from keras_cycle.diagnostics.statistics.uses import UseVerdict
    from keras_cycle.diagnostics.summaries import Summarizer

__all__ = [
    "Baseline",
    "ConformalCalibrator",
    "Estimate",
    "Finding",
    "LatentReport",
    "OODDetector",
    "Report",
    "Summarizer",
    "UseVerdict",
    "audit",
    "audit_latents",
    "scores",
]

_LAZY_MODULES = {
    "audit": "auditing",
    "audit_latents": "latent.auditing",
    "Baseline": "baselines",
    "UseVerdict": "statistics.uses",
    "ConformalCalibrator": "conformal",
    "OODDetector": "ood",
    "Summarizer": "summaries",
    "Finding": "statistics.findings",
    "LatentReport": "latent.auditing",
    "Report": "report.report",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LAZY_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
