"""Feature maps. `features(X)` is the matrix that a linear model is then fitted on.

A plain function `features(X)` serves as one too.

>>> import tikhojax as tj
>>> print(tj.features.Polynomial(2)([[2.0, 3.0]]))
[[1. 2. 3. 4. 6. 9.]]
"""

from ._additive import Additive
from ._expansions import Nystrom, RandomFourier, choose_centers
from ._expansions import _as_key as _as_key
from ._explicit import Dictionary, Polynomial
from ._map import FeatureMap
from ._map import _Adapted as _Adapted
from ._map import _adapted as _adapted
from ._map import _FeaturesLike as _FeaturesLike

__all__ = ["Additive", "Dictionary", "FeatureMap", "Nystrom", "Polynomial", "RandomFourier", "choose_centers"]
