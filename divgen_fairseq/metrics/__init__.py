"""Repetition, diversity and quality metrics, which need neither torch nor fairseq.

>>> score(["the cat the cat"], ["the cat sat"], ["repeat"])["repeat"].score
2.0

Every module of this package is imported with it, so a new module that calls `register_metric` adds a metric.
"""

from divgen_fairseq.metrics.api import Score, score
from divgen_fairseq.metrics.corpus import Settings
from divgen_fairseq.metrics.loops import Loop, detect_loops
from divgen_fairseq.metrics.registry import import_metric_modules

__all__ = ["Loop", "Score", "Settings", "detect_loops", "score"]

import_metric_modules()
