"""The settings of JAX that hold inside the package."""

import contextlib
from collections.abc import Iterator

import jax


@contextlib.contextmanager
def own_settings() -> Iterator[None]:
    """Broadcasting, real-times-complex and full precision, whatever the caller asks of their own code.

    The precision is for the caller's kernels, feature maps, penalties and losses, which are traced in here.
    """
    promotion = jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard")
    with promotion[0], promotion[1], jax.default_matmul_precision("highest"):
        yield
