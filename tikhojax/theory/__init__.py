"""The bounds of learning theory for linear models, as numbers.

The hypotheses are f(x) = x·w with ‖w‖ ≤ `radius`, on inputs with ‖x‖ ≤ `input_norm`. The bounds follow
Carlo Ciliberto's lecture "Tikhonov Regularization", and `diagnose` follows Stéphane Canu and Cheng Soon
Ong's "Learning and regularization". Numbers broadcast against each other, and every function can be jitted
and mapped. A number out of range raises, or gives NaN if it is traced.

>>> import tikhojax as tj
>>> bound = tj.theory.sample_error_bound(tj.losses.Logistic(), 1.0, n=10_000, d=5)
>>> print(f"{bound.value:.2f}", int(tj.theory.sufficient_steps(10.0, 1.0, bound.value)))
0.23 22
"""

from ._bounds import (
    LossConstants,
    OperationCounts,
    SampleBound,
    covering_number,
    gradient_lipschitz,
    log_covering_number,
    loss_constants,
    operation_counts,
    optimization_error_bound,
    sample_error_bound,
    sufficient_steps,
)
from ._diagnosis import Diagnosis, diagnose
from ._excess import ExcessRisk, excess_risk

__all__ = [
    "Diagnosis",
    "ExcessRisk",
    "LossConstants",
    "OperationCounts",
    "SampleBound",
    "covering_number",
    "diagnose",
    "excess_risk",
    "gradient_lipschitz",
    "log_covering_number",
    "loss_constants",
    "operation_counts",
    "optimization_error_bound",
    "sample_error_bound",
    "sufficient_steps",
]
