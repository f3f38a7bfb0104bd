"""Trailcast from Python: replay files, load a model, and predict.

Keyword arguments beyond those named are settings, as in docs/settings.md.
"""

import importlib
from typing import TYPE_CHECKING

from trailcast.errors import TrailcastError

if TYPE_CHECKING:
    from trailcast.predictor import Predictor, load, replay
    from trailcast.stream.schema.outputs import Recommendation, ScoredCategory, ScoredPoi
    from trailcast.stream.serving.responses import ExplainedRecommendation

__all__ = [
    "ExplainedRecommendation",
    "Predictor",
    "Recommendation",
    "ScoredCategory",
    "ScoredPoi",
    "TrailcastError",
    "load",
    "replay",
]

# Every command imports this package, so names are imported on first use (PEP 562): the predictor imports Numba.
_EXPORT_MODULES = {
    **dict.fromkeys(("Predictor", "load", "replay"), "trailcast.predictor"),
    **dict.fromkeys(("Recommendation", "ScoredCategory", "ScoredPoi"), "trailcast.stream.schema.outputs"),
    "ExplainedRecommendation": "trailcast.stream.serving.responses",
}


def __getattr__(name: str) -> object:
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_EXPORT_MODULES[name]), name)


def __dir__() -> list[str]:
    return __all__
