"""Many rows: Nyström paths in row blocks, and summaries of streams."""

import jax
import numpy as np

import tikhojax as tj

from .floor import Work
from .harness import Trial, Workload, best_time, clock, relative_error

D, LENGTHSCALE, LAMS = 10, 3.0, np.geomspace(1e-6, 1e-1, 50)


def sample(n, seed=0):
    """Noisy values of a smooth function, and the function's own."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n, D))
    f = np.sin(X[:, 0]) + X[:, 1] * X[:, 2] / 2
    return X, f + 0.3 * rng.standard_normal(n), f


def predictions(X, y, centers, lams, new):
    features = tj.features.Nystrom(tj.kernels.RBF(LENGTHSCALE), centers)
    return tj.ridge(X, y, lams, features=features, intercept=True).predict(new)


def work(n, m):
    return Work(flops=n * m * m + 2 * n * m * D, bytes=8 * n * D, eigh=(m, m))


def nystrom_path(large):
    n, m = (500_000, 2000) if large else (200_000, 1000)
    (X, y, _), new = sample(n), sample(100, seed=1)[0]

    def sklearn():
        from sklearn.kernel_approximation import Nystroem
        from sklearn.linear_model import Ridge

        features = Nystroem(gamma=0.5 / LENGTHSCALE**2, n_components=m).fit(X[:m])
        return Ridge(n * LAMS[0]).fit(features.transform(X), y).predict(features.transform(new))

    return Trial(
        predictions,
        (X, y, X[:m], LAMS, new),
        {"scikit-learn Nystroem + Ridge, one λ": sklearn},
        error=lambda ours, theirs: relative_error(ours[0], theirs),
        work=work(n, m),
    )


def million_rows(large):
    """No peer fits in memory, so the check is that the fit finds the function under the noise."""
    n, m = 10_000_000 if large else 1_000_000, 1000
    (X, y, _), (new, _, f) = sample(n), sample(1000, seed=1)

    def note(_):
        tenth = jax.device_put((X[: n // 10], y[: n // 10], X[:m], LAMS, new))
        program = jax.jit(predictions).lower(*tenth).compile()
        seconds = best_time(lambda: program(*tenth), clock(lambda: program(*tenth))[0])
        memory = program.memory_analysis().temp_size_in_bytes / 1e6
        return f"a tenth of the rows: {seconds:.2f} s, {memory:.0f} MB of working memory"

    return Trial(
        predictions,
        (X, y, X[:m], LAMS, new),
        {},
        error=lambda ours, _: relative_error(ours[0], f),
        tolerance=0.1,
        work=work(n, m),
        note=note,
    )


def stream(batches):
    """The same batch again and again, so that the fit is known and making the data is not timed."""

    def build(large):
        n, d = (200_000, 200) if large else (20_000, 100)
        rng = np.random.default_rng(0)
        X, y = rng.standard_normal((n, d)) + 1000, rng.standard_normal(n)
        exact = np.linalg.lstsq(X - X.mean(0), y - y.mean())[0]

        def ours():
            summary = tj.summarize_batches(((X, y) for _ in range(batches)), intercept=True)
            return tj.ridge(summary, None, 0.0).coef

        rate = Work(flops=batches * n * d * d, bytes=batches * X.nbytes)
        return Trial(ours, (), {}, error=lambda ours, _: relative_error(ours, exact), work=rate, jit=False)

    return build


WORKLOADS = [
    Workload("Nyström path of 50 λ, 200,000 rows, 1,000 centres", nystrom_path, 2.5),
    Workload("Nyström path of 50 λ, 1,000,000 rows, 1,000 centres", million_rows),
    Workload("summary of 4 batches of 20,000 × 100", stream(4)),
    Workload("summary of 40 batches of 20,000 × 100", stream(40)),
]
