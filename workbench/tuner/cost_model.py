"""Cost models: guesses at which candidates are fast, which improve as results come in."""

from __future__ import annotations

import importlib
import math
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Protocol

import numpy as np

from workbench.runtime.arguments import Array
from workbench.tuner.candidates import Candidate
from workbench.tuner.measuring import Checkpoint

#: With fewer results than this, the sketches' own guesses are used.
MIN_SAMPLES = 12
#: The results kept for training: the fastest half of this many, and the latest half.
MAX_SAMPLES = 768
#: Times beyond this multiple of the best, and failures, are all just slow.
SLOWEST = 8.0
#: The weight of a result for other sizes of the kernel.
RELATIVE_WEIGHT = 0.3
#: How far a sketch's guess is believed before any correction is learned.
TRUST = 0.7
TREES = 40
_PARAMETERS = {
    "objective": "reg:squarederror",
    "max_depth": 5,
    "eta": 0.2,
    "min_child_weight": 0.5,
    "colsample_bynode": 0.5,
    "max_bin": 32,
    "nthread": 1,
    "verbosity": 0,
}


class CostModel(Protocol):
    """What `wb.tune(cost_model=...)` takes. One object serves every task."""

    def update(self, candidates: Sequence[Candidate], seconds: Sequence[float]) -> None:
        """Learn from new results. A candidate that failed has an infinite time."""

    def predict(self, candidates: Sequence[Candidate]) -> Sequence[float]:
        """A score for each candidate: the lower, the faster."""


def prior_score(candidate: Candidate) -> float:
    return TRUST * math.log(min(max(candidate.prior, 1 / SLOWEST), 1e6))


class BoostedTrees:
    """For one task: xgboost learns how the log of the time differs from the sketch's guess."""

    def __init__(self, seed: int, checkpoint: Checkpoint) -> None:
        self._seed = seed % (1 << 31)
        self._checkpoint = checkpoint
        self._samples: list[tuple[Candidate, float]] = []
        self._own: object = None
        self._columns: dict[str, int] = {}
        self._booster: Any = None
        self._is_stale = False

    def update(self, candidates: Sequence[Candidate], seconds: Sequence[float]) -> None:
        self._samples += zip(candidates, seconds, strict=True)
        if len(self._samples) > MAX_SAMPLES:
            older, latest = self._samples[: -MAX_SAMPLES // 2], self._samples[-MAX_SAMPLES // 2 :]
            self._samples = sorted(older, key=lambda pair: pair[1])[: MAX_SAMPLES // 2] + latest
        self._is_stale = self._is_stale or bool(candidates)

    def predict(self, candidates: Sequence[Candidate]) -> Sequence[float]:
        if len(self._samples) < MIN_SAMPLES or not candidates:
            return [prior_score(each) for each in candidates]
        xgboost = _xgboost(self._checkpoint)
        if self._is_stale:
            self._train(xgboost, candidates[0].kernel)
        corrections = self._booster.inplace_predict(self._matrix(candidates)).tolist()
        return [prior_score(each) + x for each, x in zip(candidates, corrections, strict=True)]

    def _train(self, xgboost: Any, own: object) -> None:
        candidates = [candidate for candidate, _ in self._samples]
        self._columns = {}
        best: dict[object, float] = {}
        for candidate, seconds in self._samples:
            best[candidate.kernel] = min(seconds, best.get(candidate.kernel, sys.float_info.max))
            for name in candidate.features:
                self._columns.setdefault(name, len(self._columns))
        slowdown = np.array(
            [min(seconds / best[c.kernel], SLOWEST) for c, seconds in self._samples]
        )
        priors = np.minimum([prior_score(each) for each in candidates], math.log(SLOWEST))
        # Only the order among fast candidates matters to the search.
        weights = np.array([1.0 if each.kernel == own else RELATIVE_WEIGHT for each in candidates])
        weights /= slowdown
        labels = np.log(slowdown) - priors
        data = xgboost.DMatrix(self._matrix(candidates), labels, weight=weights, nthread=1)
        start = float(np.average(labels, weights=weights))
        parameters = {**_PARAMETERS, "seed": self._seed, "base_score": start}
        self._booster = xgboost.train(parameters, data, TREES)
        self._is_stale = False

    def _matrix(self, candidates: Sequence[Candidate]) -> Array:
        rows = [[each.features.get(name, 0.0) for name in self._columns] for each in candidates]
        return np.nan_to_num(np.array(rows, np.float64)).clip(-1e30, 1e30).astype(np.float32)


def _xgboost(checkpoint: Checkpoint) -> Any:
    """The module. Importing it can take seconds, which a stopped search does not wait for."""

    def load() -> None:
        with suppress(Exception):  # The import below raises it again.
            importlib.import_module("xgboost")

    if not hasattr(sys.modules.get("xgboost"), "train"):
        loader = threading.Thread(target=load)
        loader.start()
        while loader.is_alive():
            checkpoint()
            loader.join(0.05)
    return importlib.import_module("xgboost")
