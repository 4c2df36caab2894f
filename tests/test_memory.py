"""What XLA reserves for large jobs, which are compiled and never run."""

import jax
import numpy as np
import pytest

import tikhojax as tj

GRID, LONG = np.geomspace(1e-4, 1, 20), np.geomspace(1e-4, 1, 1000)
RBF, SOFTMAX, DIFFERENCES = tj.kernels.RBF(), tj.losses.Softmax(100), tj.penalties.Difference(2)


def reserved(function, n, d, targets=(), dtype=np.float64):
    """Gigabytes of working memory, and of data."""
    shapes = jax.ShapeDtypeStruct((n, d), dtype), jax.ShapeDtypeStruct((n, *targets), dtype)
    analysis = jax.jit(function).lower(*shapes).compile().memory_analysis()
    return analysis.temp_size_in_bytes / 1e9, analysis.argument_size_in_bytes / 1e9


def select(*args, **options):
    return lambda X, y: tj.select(X, y, *args, **options).fit.coef


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (select(GRID, intercept=True), (10**6, 200)),
        (select(GRID, intercept=True), (200, 10**6)),
        (select(LONG, tj.criteria.KFold(5), per_target=True), (3000, 500, (20_000,))),
        (select(GRID, tj.criteria.KFold(5), loss=SOFTMAX), (30_000, 384)),
    ],
    ids=["rows", "columns", "targets and grid", "classes"],
)
def test_memory_is_a_few_copies_of_the_data(function, shape):
    working, data = reserved(function, *shape)
    assert working < 5 * data + 2.2


def test_a_path_holds_no_copy_of_x():
    def path(X, y):
        return tj.ridge(X, y, LONG[::5], intercept=True, sample_weight=abs(y), penalty=DIFFERENCES)

    working, data = reserved(path, 1_000_003, 300, dtype=np.float32)
    assert working < data / 4


def test_a_weight_for_each_column_takes_no_copy_of_x():
    def path(X, y):
        return tj.ridge(X, y, LONG[::5], intercept=True, penalty=tj.penalties.Diagonal(abs(X[0])))

    working, data = reserved(path, 1_000_003, 300, dtype=np.float32)
    assert working < data / 4


def test_no_svd_is_taken_beyond_the_libraries_integers():
    shapes = jax.ShapeDtypeStruct((1000, 2_200_000), np.float32), np.ones(1000, np.float32)
    assert "svd" not in str(jax.make_jaxpr(lambda X, y: tj.ridge(X, y, GRID).coef)(*shapes))
    with pytest.raises(ValueError, match="SVD of a 1,000 × 2,200,000 matrix, which overflows"):
        jax.eval_shape(lambda X, y: tj.ridge(X, y, GRID, method="svd").coef, *shapes)


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (select(GRID, method="svd"), lambda m: (m + 1, m)),
        (select(GRID), lambda m: (m + 1, m)),
        (select(GRID, method="svd"), lambda m: (m, m + 1)),
        (select(GRID, penalty=DIFFERENCES), lambda m: (m + 1, m)),
        (select(GRID, kernel=RBF), lambda m: (m, 3)),
        (select(GRID, kernel=tj.kernels.CubicSpline(), method="svd"), lambda m: (m, 1)),
        (select(GRID, tj.criteria.ApproximateLOO(), loss=tj.losses.Softmax(11)), lambda m: (400, m // 10)),
    ],
    ids=["tall", "tall and lean", "wide", "penalty", "kernel", "spline", "approximate leave-one-out"],
)
def test_the_largest_job_that_is_taken_fits_and_the_next_is_refused(function, shape):
    """The limit is lowered to 0.1 GB, so a job may work in 0.5."""
    with tj.dense_limit(0.1):
        for side in range(3600, 0, -200):
            try:
                working, data = reserved(function, *shape(side))
                break
            except ValueError as refusal:
                assert " GB to work in" in str(refusal) and "dense_limit" in str(refusal)
    assert side < 3600 and 0.25 < working < 0.5 + 3 * data


def test_a_job_too_large_for_its_stable_route_flags_what_needs_it(rng):
    X, y = rng.standard_normal((120, 100)), rng.standard_normal(120)
    X[:, 1] = X[:, 0]
    with tj.dense_limit(1e-4):
        assert jax.jit(tj.ridge)(X, y, np.array([1e-12, 0.1])).status.tolist() == [tj.Status.UNRESOLVED, 0]
        with pytest.warns(tj.TroubleWarning, match="UNRESOLVED at 1 of 2"):
            tj.ridge(X, y, [1e-12, 0.1])
        with pytest.raises(ValueError, match="to work in"):
            tj.ridge(X, y, 0.1, method="svd")


def test_jobs_that_have_a_lean_route(capfd):
    assert reserved(select(GRID, loss=SOFTMAX, intercept=True), 3000, 384)[0] < 0.5
    assert "onstant folding" not in capfd.readouterr().err
    assert reserved(select(GRID, penalty=DIFFERENCES), 100, 20_000, dtype=np.float32)[0] < 0.1
    assert reserved(lambda X, y: tj.ridge(X, y, LONG[::10], kernel=RBF).predict_std(X), 2000, 3)[0] < 0.2


def test_a_path_too_large_to_hold_is_refused():
    with pytest.raises(ValueError, match="1,000 × 20,000 × 500 coefficients, 80 GB"):
        reserved(lambda X, y: tj.ridge(X, y, LONG), 3000, 500, (20_000,))
