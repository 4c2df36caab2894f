"""Penalties ‖Lw‖² in place of ‖w‖². Whatever L maps to zero is left free.

>>> import jax.numpy as jnp, tikhojax as tj
>>> fit = tj.ridge(jnp.eye(3), [0, 1, 0], 1 / 3, penalty=tj.penalties.Difference(2))
>>> print((7 * fit.coef).round(3))
[2. 3. 2.]
"""

from ._diagonal import Diagonal, Groups
from ._difference import Difference
from ._matrix import Matrix, Quadratic
from ._penalty import Penalty
from ._sum import Sum

__all__ = ["Diagonal", "Difference", "Groups", "Matrix", "Penalty", "Quadratic", "Sum"]
