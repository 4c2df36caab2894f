"""Probabilities as targets, and a user's loss of a row's outputs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.special

import tikhojax as tj
from tikhojax import Status
from tikhojax.criteria import ApproximateLOO, Holdout, KFold
from tikhojax.losses import Logistic, Softmax, VectorLoss

from .helpers import error, finite_difference

N, D, C = 40, 3, 3
_rng = np.random.default_rng(0)
X = _rng.standard_normal((N, D)) + 0.5
P = scipy.special.softmax(2 * X @ _rng.standard_normal((D, C)) + _rng.standard_normal((N, C)), 1)
LABELS = P.argmax(1)
P[:6] = np.eye(C)[LABELS[:6]]
S = _rng.uniform(0.5, 2, N) * (np.arange(N) != 9)
LAMS = np.array([1e-3, 0.1])


class CrossEntropy(VectorLoss):
    def __call__(self, f, y):
        return jax.nn.logsumexp(f) - y @ f


class PseudoHuber(VectorLoss):
    """Of the whole residual, so it ignores no direction."""

    delta: jax.Array

    def __call__(self, f, y):
        return jnp.sqrt(self.delta**2 + jnp.sum((f - y) ** 2))


class Mahalanobis(VectorLoss):
    root: jax.Array

    def __call__(self, f, y):
        return jnp.sum((self.root @ (f - y)) ** 2)


def fit(y, loss, lam=LAMS, X=X):
    return tj.tikhonov(X, y, lam, loss=loss, intercept=True, sample_weight=S)


def stacked(fit):
    return np.concatenate([fit.coef, np.expand_dims(fit.intercept, len(fit.shape))], len(fit.shape))


def by_repeats(P, lam):
    """scikit-learn's fit to each row once for each class, weighted by its probability."""
    linear_model, c = pytest.importorskip("sklearn.linear_model"), P.shape[1]
    model = linear_model.LogisticRegression(C=1 / (2 * S.sum() * lam), solver="newton-cholesky", tol=1e-12)
    model.fit(np.tile(X, (c, 1)), np.repeat(np.arange(c), N), (S * P.T).ravel())
    return np.vstack([model.coef_.T, model.intercept_ - (c > 2) * model.intercept_.mean()]).squeeze()


def test_values_and_their_gradients(rng):
    f, log_expit = 5 * rng.standard_normal((N, C)), scipy.special.log_expit
    logs = scipy.special.log_softmax(f, 1)
    assert error(Logistic()(f, P), -P * log_expit(f) - (1 - P) * log_expit(-f)) < 1e-14
    assert error(jax.grad(lambda P: Logistic()(f, P).sum())(P), -f) < 1e-14
    assert error(Softmax(C)(f, P), -np.sum(P * logs, 1)) < 1e-14
    assert error(jax.vmap(jax.grad(Softmax(C), 1))(f, P), -logs) < 1e-14
    assert error(jax.grad(lambda f: Softmax(C)(f, P).sum())(f), np.exp(logs) - P) < 1e-14
    # Small losses keep their digits, and a class that is ruled out may have a logit of −∞.
    np.testing.assert_allclose(Logistic()([-60.0, np.inf], [1e-30, 1]), [np.exp(-60) + 6e-29, 0])
    np.testing.assert_allclose(Softmax(3)([0.0, 60.0, -np.inf], [1e-30, 1, 0]), np.exp(-60) + 6e-29)
    assert np.isnan(Softmax(2)(np.zeros((2, 2)), [[0.5, 0.49], [1.5, -0.5]])).all()
    assert error(Softmax(3)(f[0], [0, 1, 2]), -logs[0]) < 1e-14  # Integers are labels if they can be.
    with pytest.raises(ValueError, match=r"labels of shape \(40,\) or probabilities of shape \(40, 3\)"):
        Softmax(3)(f, P[:, :2])


def test_fits_against_scikit_learn():
    two = np.stack([1 - P[:, 0], P[:, 0]], 1)
    assert error(stacked(fit(P[:, 0], Logistic())), [by_repeats(two, lam) for lam in LAMS]) < 1e-8
    expected = [by_repeats(P, lam) for lam in LAMS]
    assert error(stacked(fit(P, Softmax(C))), expected) < 1e-8
    assert error(stacked(fit(P, CrossEntropy())), expected) < 1e-8
    for loss in (Softmax(C), CrossEntropy()):
        found = tj.newton(X, P, LAMS, 12, loss=loss, intercept=True, sample_weight=S)
        assert error(stacked(found), expected) < 1e-8


def test_rounded_probabilities_pass_and_wrong_ones_do_not():
    exact = stacked(fit(P, Softmax(C)))
    for dtype in (jnp.float32, jnp.float16, jnp.bfloat16):
        rounded = np.asarray(jax.nn.softmax(jnp.log(P).astype(dtype)), float)
        assert error(stacked(fit(rounded, Softmax(C))), exact) < 4 * float(jnp.finfo(dtype).eps)
    assert error(stacked(fit(P.astype(np.float32).astype(float), CrossEntropy())), exact) < 1e-6
    for wrong in (0.99 * P, P + np.array([0.1, -0.1, 0])):
        with pytest.raises(ValueError, match=r"BAD_LABELS.*sum to 1"):
            fit(wrong, Softmax(C))
    for wrong in (1.01 * P[:, 0], np.where(P[:, 0] > 0, P[:, 0], -1)):
        with pytest.raises(ValueError, match=r"BAD_LABELS.*\[0, 1\]"):
            fit(wrong, Logistic())
    with pytest.raises(ValueError, match=r"probabilities of shape \(40, 4\)"):
        fit(P, Softmax(4))
    assert error(stacked(fit(P * (S > 0)[:, None], Softmax(C))), exact) < 1e-12  # Padding may hold anything.


@pytest.mark.filterwarnings("ignore::tikhojax.TroubleWarning")
def test_only_hard_labels_can_be_separated():
    lams, hard = np.array([0.0, 0.1]), np.eye(C)[np.argmax(X, 1)]
    for y, loss in [(hard, Softmax(C)), (1.0 * (X[:, 0] > 0), Logistic())]:
        assert fit(y, loss, lams).status.tolist() == [Status.SEPARABLE, Status.OK]
        assert not fit(0.97 * y + 0.01, loss, lams).status.any()
    assert fit(hard, CrossEntropy(), lams).status[0] != Status.OK
    rare = P * [1, 1, 1e-200] + [1e-3, 0, 0]
    assert np.all(fit(rare / rare.sum(1, keepdims=True), Softmax(C)).status != Status.OUT_OF_RANGE)


def test_derivatives_in_probabilities_at_0_and_1(rng):
    """Central differences step outside [0, 1], where the formula goes on smoothly."""
    for y, loss in [(P[:, 0], Logistic()), (P, Softmax(C))]:
        size, direction = lambda y, loss=loss: fit(y, loss).norm.sum(), rng.standard_normal(y.shape)
        slope = np.sum(jax.jit(jax.grad(size))(y) * direction)
        assert error(slope, finite_difference(size, y, direction)) < 1e-6


def test_scores_of_probabilities():
    ids, loss = np.arange(N) % 2, Softmax(C)
    f = np.zeros((N, C))
    for j in (0, 1):
        share = np.sum(S * (ids != j)) / S.sum()
        part = tj.tikhonov(X, P, LAMS / share, loss=loss, intercept=True, sample_weight=S * (ids != j))
        f[ids == j] = part[1].predict(X)[ids == j]
    errors = np.average(f.argmax(1) != LABELS, weights=S)
    options = dict(loss=loss, intercept=True, sample_weight=S)
    assert (
        error(tj.evaluate(X, P, 0.1, KFold(2, ids, metric=tj.metrics.ErrorRate()), **options), errors) < 1e-12
    )
    # A fit to probabilities can be scored on labels.
    expected = np.mean(loss(fit(P, loss).predict(X), LABELS), 1)
    assert error(tj.evaluate(X, P, LAMS, Holdout(X, LABELS), **options), expected) < 1e-8


def test_a_vector_loss_against_scipy():
    loss, y = PseudoHuber(jnp.array(0.5)), 3 * P + 1

    def objective(z):
        f = X @ z.reshape(-1, C)[:-1] + z[-C:]
        return jnp.average(jax.vmap(loss)(f, y), weights=S) + 0.1 * jnp.sum(z[:-C] ** 2)

    slope = jax.jit(jax.grad(objective))
    expected = scipy.optimize.root(slope, np.tile(y.mean(0), D + 1) / 2, method="lm", tol=1e-14).x.reshape(
        -1, C
    )
    options = dict(loss=loss, intercept=True, sample_weight=S)
    found = tj.tikhonov(X, y, 0.1, **options)
    assert error(stacked(found), expected) < 1e-8 and found.norm.shape == ()
    assert error(stacked(tj.ivanov(X, y, found.norm, **options)), expected) < 1e-7
    assert error(stacked(tj.gradient_descent(X, y, 0.1, 2000, **options)), expected) < 1e-7


@pytest.mark.parametrize("root", [np.diag([1, 1e-5, 3]), np.array([[1.0, 2, 0], [0, 0, 0], [0, 0, 0]])])
def test_a_quadratic_in_any_units_and_with_directions_that_it_ignores(root):
    """In the eigenvectors of the quadratic it is a ridge for each, whose leave-one-out is exact."""
    mu, V = np.linalg.eigh(root.T @ root)
    mu, V = mu[mu > 1e-14], V[:, mu > 1e-14]
    each = [
        tj.ridge(X, P @ v, 0.1 / m, intercept=True, sample_weight=S) for m, v in zip(mu, V.T, strict=True)
    ]
    options = dict(intercept=True, sample_weight=S)
    scores = [m * tj.evaluate(X, P @ v, 0.1 / m, **options) for m, v in zip(mu, V.T, strict=True)]
    loss = Mahalanobis(jnp.asarray(root))
    assert error(stacked(fit(P, loss, 0.1)), np.stack([stacked(one) for one in each], 1) @ V.T) < 1e-6
    assert error(tj.evaluate(X, P, 0.1, ApproximateLOO(), loss=loss, **options), sum(scores)) < 1e-7
    L = tj.theory.gradient_lipschitz(X, P, loss=loss) / tj.theory.gradient_lipschitz(X, P[:, 0])
    assert 1 - 1e-9 <= L / mu.max() < 1.2


def test_a_vector_loss_as_a_metric():
    root, metric = np.diag([1.0, 2, 3]), Mahalanobis(jnp.diag(jnp.array([1.0, 2, 3])))
    expected = tj.evaluate(X, P, LAMS, per_target=True) @ np.diag(root) ** 2
    assert error(tj.evaluate(X, P, LAMS, tj.criteria.LOO(metric)), expected) < 1e-12


class NotScalar(VectorLoss):
    def __call__(self, f, y):
        return (f - y) ** 2


def test_a_vector_loss_is_refused_by_name():
    with pytest.raises(ValueError, match=r"must give a scalar.*NotScalar gave shape \(3,\)"):
        fit(P, NotScalar())
    with pytest.raises(ValueError, match=r"a column for each output.*one_hot"):
        fit(LABELS, CrossEntropy())
    with pytest.raises(ValueError, match="per_target"):
        tj.evaluate(X, P, LAMS, loss=CrossEntropy(), per_target=True)
    with pytest.raises(TypeError, match="VectorLoss"):
        tj.theory.loss_constants(CrossEntropy(), 1.0)
