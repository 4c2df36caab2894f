"""Each family of problems: a few compiled programs, and many tables through them."""

import decimal
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import tikhojax as tj

from . import data, exact, structured
from .judge import judge, spread


def scored(X, y, lam, criteria, **options):
    """A score that is not to be trusted is NaN."""
    grid, ok = lam * jnp.array([1, 30]), jnp.zeros((), int)
    return {
        name: (tj.evaluate(X, y, grid, criterion, **options)[0], ok) for name, criterion in criteria.items()
    }


class Linear(NamedTuple):
    n: int
    d: int
    tables: int
    intercept: bool = True
    weighted: bool = True
    order: int = 0  # Of the differences that are penalized.
    rows: int | None = None  # If given, the n rows are repeated up to so many.

    def program(self, X, y, s, lam, direction, units):
        penalty = tj.penalties.Difference(self.order) if self.order else None
        options = dict(intercept=self.intercept, sample_weight=s if self.weighted else None, penalty=penalty)
        found, (dy, stretch) = {}, direction
        for route, grid in [("one λ", 1), ("path", jnp.array([1, 30], X.dtype))]:

            def solve(t, grid=grid):
                fit = tj.ridge(X * (1 + t[2] * stretch), y + t[1] * dy, (lam + t[0]) * grid, **options)
                return (fit[0] if fit.shape else fit).coef, fit[0] if fit.shape else fit

            zero = jnp.zeros((), X.dtype)
            coef, slope, fit = jax.jvp(lambda t: solve((t, 0, 0)), (zero,), (zero + 1,), has_aux=True)
            values = {"coef": coef, "coef in the columns' units": coef * units, "d coef / dλ": slope}
            values["std"] = fit.predict_std(X[:: len(X) // self.n][:4])
            if not self.rows:
                changes = jax.jacfwd(lambda t: solve((0, *t))[0])(jnp.zeros(2, X.dtype))
                values["d coef / dy"], values["d coef / dX"] = changes.T
            found |= {f"{name}, {route}": (value, fit.status) for name, value in values.items()}
        if self.d > self.n:  # With no derivative, repeated rows take a shorter route.
            fit = tj.ridge(X, y, lam, **options)
            found["coef, at rest"] = fit.coef, fit.status
            found["coef in the columns' units, at rest"] = fit.coef * units, fit.status
        criteria = {"LOO": tj.criteria.LOO(), "GCV": tj.criteria.GCV(), "Evidence": tj.criteria.Evidence()}
        if self.n > 20 and not self.rows:
            criteria["KFold"] = tj.criteria.KFold(3, np.arange(self.n) % 3)
        found |= scored(X, y, lam, criteria, **options)
        return found | {"Evidence": (jnp.exp(found["Evidence"][0].astype(float)), found["Evidence"][1])}

    def outcomes(self, dtype, seeds):
        program, copies = functools.partial(_linear_program, self), (self.rows or self.n) // self.n
        L = np.diff(np.eye(self.d), self.order, 0) if self.order else None
        for seed in seeds:
            rng = np.random.default_rng([seed, self.n, self.d])
            X, y, s, story = data.table(rng, self.n, self.d)
            X, y, s = (x.astype(dtype) for x in (X, y, s if self.weighted else np.ones(self.n)))
            # Stretching columns changes no rank. By powers of 2, it rounds nothing either.
            direction = (
                (y.std() * rng.standard_normal(self.n)).astype(dtype),
                dtype(0.5) ** np.arange(self.d, dtype=dtype) * (np.arange(self.d) % 3 > 0).astype(dtype),
            )
            sizes = [spread(x, s, self.intercept) for x in (X, y)]
            rows = [np.repeat(x, copies, 0) for x in (X, y, s, direction[0])]
            for lam in np.array([0, 10 ** rng.uniform(-9, -4), 10 ** rng.uniform(-4, 1)], dtype):
                ours = program(*rows[:3], lam, (rows[3], direction[1]), sizes[0])

                def reference(move, X=X, y=y, s=s, lam=lam, direction=direction, sizes=sizes):
                    at = exact.exact(lam or 1e-55)
                    changes = exact.exact(direction[0]), move(X, sizes[0]) * exact.exact(direction[1])
                    settings = dict(
                        intercept=self.intercept, copies=np.full(self.n, copies), direction=changes
                    )
                    found = exact.ridge(
                        move(X, sizes[0]),
                        move(y, sizes[1]),
                        exact.exact(s),
                        at,
                        points=move(X[:4], sizes[0]),
                        L=L,
                        **settings,
                    )
                    # At λ = 0 there is no prior, and a change of X may change the rank.
                    return {
                        k: v for k, v in found.items() if lam or k not in ("std", "Evidence", "d coef / dX")
                    }

                # Derivatives are held to backward stability itself, wherever that says anything.
                alike = lambda quantity, lam=lam: lam == 0 or not quantity.startswith("d ")  # noqa: E731
                yield from judge(ours, reference, dtype, f"seed {seed} ({story}), λ = {lam:.0e}", alike=alike)


_linear_program = jax.jit(Linear.program, static_argnums=0)  # Shared by the tests of a family.


class Logistic(NamedTuple):
    n: int
    d: int
    tables: int

    @staticmethod
    def program(X, y, s, lam):
        def solve(lam):
            fit = tj.tikhonov(X, y, lam, loss=tj.losses.Logistic(), intercept=True, sample_weight=s)
            return fit.coef, fit.status

        coef, slope, status = jax.jvp(solve, (lam,), (jnp.ones_like(lam),), has_aux=True)
        return {"coef": (coef, status), "d coef / dλ": (slope, status)}

    def outcomes(self, dtype, seeds):
        program = jax.jit(self.program)
        for seed in seeds:
            rng = np.random.default_rng([seed, self.n, self.d])
            X, y, s, story = data.table(rng, self.n, self.d)
            X, y, s = (x.astype(dtype) for x in (X, (y > np.median(y)) ^ (rng.random(self.n) < 0.2), s))
            lam = dtype(10 ** rng.uniform(-5, 0))
            ours = program(X, y, s, lam)

            def reference(move, X=X, y=y, s=s, lam=lam, start=np.nan_to_num(ours["coef"][0])):
                return exact.logistic(move(X, spread(X, s)), y, exact.exact(s), exact.exact(lam), start)

            label = f"seed {seed} ({story}), λ = {lam:.0e}"
            yield from judge(ours, reference, dtype, label, alike=lambda quantity: quantity == "coef")


class Kernel(NamedTuple):
    n: int
    tables: int
    make: Callable  # Of a length.
    formula: Callable  # Of distance over that length.
    spline: bool = False

    def program(self, X, y, s, lam, new, length):
        options, found = dict(kernel=self.make(length), intercept=True, sample_weight=s), {}
        for route, grid in [("one λ", 1), ("path", jnp.array([1, 30], X.dtype))]:

            def solve(lam, grid=grid):
                fit = tj.ridge(X, y, lam * grid, **options)
                return (fit := fit[0] if fit.shape else fit).predict(new), fit

            f, slope, fit = jax.jvp(solve, (lam,), (jnp.ones_like(lam),), has_aux=True)
            values = {"prediction": f, "d prediction / dλ": slope, "std": fit.predict_std(new)}
            found |= {f"{name}, {route}": (value, fit.status) for name, value in values.items()}
        return found | scored(X, y, lam, {"LOO": tj.criteria.LOO(), "GCV": tj.criteria.GCV()}, **options)

    def outcomes(self, dtype, seeds):
        program = jax.jit(self.program)
        for seed in seeds:
            rng = np.random.default_rng([seed, self.n])
            X, y, s, story = data.sites(rng, self.n)
            length = dtype(3e7 if "timestamps" in story else 1)
            new = X[:6] + 0.02 * length * rng.standard_normal((6, 1))
            X, y, s, new = (x.astype(dtype) for x in (X, y, s, new))
            for lam in (10 ** rng.uniform([-8, -4], [-4, 0]) * float(length) ** (3 * self.spline)).astype(
                dtype
            ):

                def reference(move, X=X, y=y, s=s, lam=lam, new=new, length=length):
                    # A spline's data are its sites. Any other kernel's are the entries of its matrix.
                    x = np.vstack([X, new])
                    x = move(x, self.spline * spread(X, s))
                    K = self.formula(abs(x - x.T), exact.exact(length))
                    if not self.spline:
                        K = K + move(K.astype(float), 1) - exact.exact(K.astype(float))
                    N, n = np.hstack([x * 0 + 1, x][: 1 + self.spline]), self.n
                    at_new = K[n:, :n], N[n:], np.diagonal(K)[n:]
                    return exact.kernel_ridge(
                        K[:n, :n], N[:n], move(y, spread(y, s)), exact.exact(s), exact.exact(lam), at_new
                    )

                ours, label = program(X, y, s, lam, new, length), f"seed {seed} ({story}), λ = {lam:.0e}"
                yield from judge(ours, reference, dtype, label, alike=lambda _: self.spline)


def _rbf(r, length):
    with decimal.localcontext(prec=40):
        return exact.exp(-np.minimum((r / length * 4) ** 2 / 2, decimal.Decimal(300)))


FAMILIES = {
    "10 × 4, no intercept": Linear(10, 4, 60, intercept=False, weighted=False),
    "40 × 8": Linear(40, 8, 100),
    "10 × 20": Linear(10, 20, 40),
    "40 × 8, second differences": Linear(40, 8, 40, weighted=False, order=2),
    "5,000 × 8": Linear(40, 8, 40, weighted=False, rows=5000),
    "10⁶ × 6": Linear(40, 6, 2, weighted=False, rows=10**6),
    "logistic, 40 × 6": Logistic(40, 6, 40),
    "RBF, 20 sites": Kernel(20, 30, lambda length: tj.kernels.RBF(length / 4), _rbf),
    "spline, 20 sites": Kernel(20, 30, lambda _: tj.kernels.CubicSpline(), lambda r, _: r**3 / 12, True),
}


STRUCTURED = structured.families(_rbf)
