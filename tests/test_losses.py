"""The losses against scikit-learn's and SciPy's formulas, and their hand-written derivatives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

from tikhojax import losses

from .helpers import error

F = np.array([-800.0, -3.0, -0.4, 0.0, 0.7, 2.0, 40.0])
SIGNS = np.array([1, -1, 1, 1, -1, 1, 1])


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (losses.Logistic(), -scipy.special.log_expit(SIGNS * F)),
        (losses.Hinge(), np.maximum(0, 1 - SIGNS * F)),
        (losses.SquaredHinge(), np.maximum(0, 1 - SIGNS * F) ** 2),
    ],
)
def test_two_class_losses_take_every_coding(loss, expected):
    for y in (SIGNS, SIGNS > 0, ((SIGNS + 1) // 2).tolist()):
        np.testing.assert_allclose(loss(F, y), expected, rtol=1e-14)
    assert np.isnan(loss([0.0, 0.0], [2, -0.5])).all()
    assert np.isnan(loss(0.0, 0.5)) != isinstance(loss, losses.Logistic)
    assert loss(F.astype(np.float32), SIGNS).dtype == np.float32


def test_regression_losses():
    np.testing.assert_allclose(losses.Huber(0.5)(F, SIGNS), 2 * scipy.special.huber(0.5, F - SIGNS))
    np.testing.assert_allclose(losses.Huber(np.inf)(F, SIGNS), losses.Squared()(F, SIGNS))
    np.testing.assert_allclose(losses.Absolute()(F, SIGNS), np.abs(F - SIGNS))
    assert losses.Squared()(1j, 1) == 2


def test_softmax(rng):
    f, y = 5 * rng.standard_normal((2, 6, 3)), rng.integers(0, 3, 6)
    expected = -scipy.special.log_softmax(f, -1)[:, np.arange(6), y]
    assert error(losses.Softmax(3)(f, y), expected) < 1e-14
    np.testing.assert_allclose(losses.Softmax(2)([0.0, 60.0], 1), np.exp(-60))
    assert np.isnan(losses.Softmax(3)(f[0, :2], [3, 0.5])).all()
    with pytest.raises(ValueError, match=r"\(\.\.\., 4\)"):
        losses.Softmax(4)(f, y)


@pytest.mark.parametrize(
    "loss", [losses.Squared(), losses.Huber(0.8), losses.Logistic(), losses.SquaredHinge(), losses.Softmax(3)]
)
def test_derivatives_and_smoothness_agree_with_the_value(loss, rng):
    @jax.jit
    def both(f, y):
        Y = loss._encode(y[:1] if loss._coupled else y)
        total = lambda f: jnp.sum(loss._value(f, Y))  # noqa: E731
        H = jax.hessian(total)(f).reshape(f.size, f.size)
        ours = loss._slope(f, Y), loss._curvature(f, Y), loss._hessian(f, Y).times(f)
        return ours, (jax.grad(total)(f), jnp.diag(H), H @ f.ravel()), H

    ours, automatic, H = both(rng.standard_normal((3, 20)), rng.integers(0, 3, (3, 20)).astype(float))
    assert all(error(np.ravel(a), np.ravel(b)) < 1e-13 for a, b in zip(ours, automatic, strict=True))
    assert 0.9 < np.linalg.eigvalsh(H)[-1] / loss._bound <= 1 + 1e-12


def test_typical_curvature():
    Y, weights = jnp.array([[7.0, 13.0]]), jnp.full(2, 0.5)
    assert losses.Squared()._typical_curvature(Y, weights, False) == 2
    assert losses.Logistic()._typical_curvature(jnp.sign(Y), weights, False) == 0.25
    assert losses.Hinge()._typical_curvature(jnp.sign(Y), weights, False) == 1
    # A loss that is straight has the slope over the residual, here about the mean.
    np.testing.assert_allclose(losses.Absolute()._typical_curvature(Y, weights, True), 1 / 3)
    np.testing.assert_allclose(losses.Huber(0.5)._typical_curvature(Y, weights, True), 1 / 3)


class NarrowBend(losses.Loss):
    def __call__(self, f, y):
        return jax.nn.softplus(200 * (0.93 - y * f)) / 200


class Poisson(losses.Loss):
    def __call__(self, f, y):
        return jnp.exp(f) - y * f


def test_smoothness_of_a_users_loss():
    Y, weights = jnp.array([[1.0, -1.0, 1.0]]), jnp.full(3, 1 / 3)
    smoothness = jax.jit(lambda loss, Y: loss._smoothness(0 * Y, Y, weights))
    assert abs(smoothness(NarrowBend(), Y) - 50) < 1e-3
    # No global bound exists. At the minimum, the curvature is y.
    assert 5 < smoothness(Poisson(), jnp.array([[1.0, 2.0, 5.0]])) < 50
