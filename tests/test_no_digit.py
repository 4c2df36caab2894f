"""Under `jit` nobody is warned. So an entry with no correct digit is NaN, and it spoils no other."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tikhojax as tj

from .helpers import direct_kernel_ridge, direct_ridge, error

RNG = np.random.default_rng(0)
X = RNG.standard_normal((60, 1)).astype(np.float32)
Y = (np.sin(X[:, 0]) + 0.1 * RNG.standard_normal(60)).astype(np.float32)
LAMS = np.logspace(-14, -2, 13, dtype=np.float32)


def bell(A, B, width=1.0):
    return jnp.exp(-jnp.sum((A[:, None] - B) ** 2, -1) / (2 * width**2))


def exact(lam, width=1.0):
    K = np.exp(-((X.astype(float) - X.T) ** 2) / (2 * width**2))
    return K @ direct_kernel_ridge(K, Y.astype(float), len(X) * float(lam))[0]


def test_a_kernel_path_is_right_or_flagged_and_what_is_finite_has_a_digit():
    path = jax.jit(lambda: tj.ridge(X, Y, LAMS, kernel=bell))()
    f, status = np.asarray(path.predict(X)), np.asarray(path.status)
    assert set(status) == {tj.Status.OK, tj.Status.UNRESOLVED}
    for lam, values, code in zip(LAMS, f, status, strict=True):
        lost = code != tj.Status.OK and np.isnan(values).all()
        assert lost or error(values, exact(lam)) < (0.1 if code else 0.01), lam
    assert np.isnan(f[:4]).all() and np.isnan(path.coef[:4]).all() and np.isnan(path.dof[:4]).all()


@pytest.mark.parametrize("mapped", [False, True])
def test_a_lost_entry_spoils_only_its_own_gradient(mapped):
    def outputs(width):
        solve = lambda lam: tj.ridge(X, Y, lam, kernel=lambda A, B: bell(A, B, width)).predict(X)  # noqa: E731
        return jnp.sum((jax.vmap(solve) if mapped else solve)(LAMS[::12]) * Y, 1)

    lost, kept = jax.jit(jax.jacrev(outputs))(np.float32(1))
    expected = (exact(LAMS[-1], 1 + 1e-5) - exact(LAMS[-1], 1 - 1e-5)) @ Y / 2e-5
    assert np.isnan(lost) and kept == pytest.approx(expected, rel=2e-3)


def test_select_and_its_gradient_pass_over_lost_entries():
    def score(width, lams):
        return tj.select(X, Y, lams, kernel=lambda A, B: bell(A, B, width)).score

    both = jax.jit(jax.vmap(jax.value_and_grad(score), (None, 0)))
    value, slope = both(np.float32(1), np.float32([[1e-14, 1e-3, 1e-2], [1e-3, 1e-3, 1e-2]]))
    assert error(*value) < 1e-4 and error(*slope) < 1e-3


def test_with_no_score_there_is_no_fit():
    best = jax.jit(lambda: tj.select(X, Y, LAMS[:2], kernel=bell))()
    assert best.fit.status == tj.Status.UNRESOLVED and np.isnan(best.fit.predict(X)).all()


def test_an_iteration_that_diverges():
    def run(step):
        return tj.gradient_descent(X, Y, 0.1, 200, step_size=step)

    fits = jax.jit(jax.vmap(run))(np.float32([0.3, 30]))
    assert fits.status.tolist() == [tj.Status.OK, tj.Status.DIVERGED]
    assert error(fits.coef[0], direct_ridge(X, Y, 0.1 * len(X))[0]) < 1e-5
    assert np.isnan(fits.coef[1]).all() and np.isnan(fits.objective[1])
    assert np.isnan(jax.jit(lambda: tj.spectral(X, Y, tj.filters.Landweber(5, 30.0)).coef)()).all()


@pytest.mark.parametrize("criterion", [None, tj.criteria.KFold(3)], ids=["default", "KFold"])
def test_a_target_with_no_minimum_leaves_the_others_their_choice(criterion, rng):
    A = rng.standard_normal((80, 3))
    counts = rng.poisson(np.exp(A[:, [0, 1, 1]] * [0.2, 0, 1]))
    options = dict(criterion=criterion, loss=tj.losses.Poisson(), intercept=True, per_target=True)
    choose = jax.jit(lambda y: tj.select(A, y, np.logspace(-4, 2, 9), **options))
    spoilt, sound = choose(counts * [1, 0, 1]), choose(counts)
    assert spoilt.fit.status == tj.Status.SEPARABLE and sound.fit.status == tj.Status.OK
    assert error(spoilt.parameter[::2], sound.parameter[::2]) == 0
    assert error(spoilt.fit.coef[:, ::2], sound.fit.coef[:, ::2]) < 1e-6


def test_a_rung_that_gives_way_does_not_stop_debug_nans(rng):
    A = rng.standard_normal((30, 3))[:, [0, 1, 2, 0]]
    with jax.debug_nans(True):
        assert error(tj.ridge(A, A[:, 0], 0.0).coef, [0.5, 0, 0, 0.5]) < 1e-12
