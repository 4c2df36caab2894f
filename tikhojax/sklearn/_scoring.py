"""What a splitter and a scorer are given, with scikit-learn's metadata routing or without it."""

import dataclasses
import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from sklearn import get_config
from sklearn.base import is_classifier
from sklearn.model_selection import check_cv
from sklearn.utils import _safe_indexing
from sklearn.utils.metadata_routing import process_routing

from ._data import Data


class Scoring(NamedTuple):
    """A scorer and its arguments. X and y may be data frames."""

    scorer: Any
    X: Any
    y: Any
    score_params: dict[str, Any]
    split_params: dict[str, Any]

    @staticmethod
    def of(estimator: Any, scorer: Any, X: Any, y: Any, weights: Any, params: dict[str, Any]) -> "Scoring":
        """Share out the weights, and the `params` of `fit`."""
        weighted = {} if weights is None else {"sample_weight": weights}
        if get_config()["enable_metadata_routing"]:
            routed: Any = process_routing(estimator, "fit", **weighted, **params)
            return Scoring(scorer, X, y, routed.scorer.score, routed.splitter.split)
        if unknown := sorted(params.keys() - {"groups"}):
            raise ValueError(f"Passing {unknown} to `fit` is only supported if enable_metadata_routing=True.")
        takes = {"sample_weight", "kwargs"} & metric_parameters(scorer)
        return Scoring(scorer, X, y, weighted if takes else {}, {"groups": params.get("groups")})

    def part(self, rows: np.ndarray) -> "Scoring":
        """Some of the rows, with their share of any metadata that has an entry for each row."""
        params = {
            name: _safe_indexing(value, rows) if np.shape(value)[:1] == (len(self.y),) else value
            for name, value in self.score_params.items()
        }
        return self._replace(
            X=_safe_indexing(self.X, rows), y=_safe_indexing(self.y, rows), score_params=params
        )

    def folds(self, estimator: Any, data: Data) -> Iterator[tuple[Data, np.ndarray, np.ndarray]]:
        """The training set, its rows, and the rows to score, for each of the estimator's splits."""
        splitter: Any = check_cv(estimator.cv, self.y, classifier=is_classifier(estimator))
        rows = np.arange(len(self.y))
        splits = [(rows[a], rows[b]) for a, b in splitter.split(self.X, self.y, **self.split_params)]
        if not splits:
            raise ValueError("`cv` gave no splits. A generator can be used only once: make it a list.")
        data = dataclasses.replace(data, least_rows=max(len(train) for train, _ in splits))
        for train, test in splits:
            yield data.part(train, train), train, data.unmasked(test)

    def scored(self, model: Any) -> float:
        """The scorer's verdict."""
        return float(self.scorer(model, self.X, self.y, **self.score_params))


def metric_parameters(scorer: Any) -> set[str]:
    """The parameters of the metric inside a scorer, or of the scorer itself if it is a plain function."""
    return set(inspect.signature(getattr(scorer, "_score_func", scorer)).parameters)
