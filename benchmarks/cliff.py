"""Our time on float32 data over that of plain JAX in float64, as the data get harder.

Run `python -m benchmarks.cliff`. Ours is under `jit` with x64 off. The peer is the cheapest factorization
that comes within float32's √eps of the exact answer, which a float64 SVD gives from the same data.
"""

import argparse
import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import cho_solve

import tikhojax as tj

from .data import conditioned, dummies
from .harness import SQRT_EPS, along_path, best_time, cast, clock, in_float64

SIZES = [(1000, 50), (8000, 600)]
PATH_LENGTH = 20
BUDGET = 0.4  # Seconds of calls for each side of a cell.
LEGEND = """\
Each figure is our time over the peer's, and is bold above 2. A column is the Gram matrix's condition number.
The peer takes C, a Cholesky factor of the Gram matrix; E, its eigenvectors; Q, a QR of X; or S, an SVD of X.
† means that our own error is beyond √eps."""


class Column(NamedTuple):
    """A kind of data."""

    matrix: Callable  # Of (rng, n, d).
    lam: float  # The λ of one solve, and the least of a path.


def with_condition(condition):
    """λ is a hundredth of the least eigenvalue, so it hides none of the condition number."""
    return Column(functools.partial(conditioned, condition=condition), 0.01 / condition)


COLUMNS = {f"1e{power}" if power else "1": with_condition(10.0**power) for power in range(0, 13, 2)}
COLUMNS["1e4, λ = 0"] = with_condition(1e4)._replace(lam=0.0)
COLUMNS["dummies, λ = 0"] = Column(dummies, 0.0)


# The factorizations, of a tall A. Two give a lower triangular L with LLᵀ = AᵀA + shift.


def cholesky_root(A, shift):
    return jnp.linalg.cholesky(A.T @ A + shift * jnp.eye(A.shape[1]), symmetrize_input=False)


def qr_root(A, shift):
    return jnp.linalg.qr(jnp.vstack([A, jnp.sqrt(shift) * jnp.eye(A.shape[1])]), "r").T


# Two give the eigenvalues and eigenvectors of AᵀA. An eigenvalue that is only rounding becomes ∞, so that its
# direction drops out as it does from a pseudoinverse.


def gram_spectrum(A):
    mu, V = jnp.linalg.eigh(A.T @ A, symmetrize_input=False)
    rounding = len(mu) * jnp.finfo(A.dtype).eps * mu[-1]
    return jnp.where(mu > rounding, mu, jnp.inf), V


def svd_spectrum(A):
    _, sigma, Vt = jnp.linalg.svd(jnp.linalg.qr(A, "r"))
    rounding = len(A) * jnp.finfo(A.dtype).eps * sigma[0]
    return jnp.where(sigma > rounding, sigma**2, jnp.inf), Vt.T


# The jobs in plain JAX. Each returns a row for each λ.


def path_by_roots(root, X, y, lams):
    n, d = X.shape

    def solve(lam):
        if d > n:
            return cho_solve((root(X.T, n * lam), True), y) @ X
        return cho_solve((root(X, n * lam), True), y @ X)

    return jax.vmap(solve)(lams)


def path_by_spectrum(spectrum, X, y, lams):
    n, d = X.shape
    mu, V = spectrum(X.T if d > n else X)
    gains = 1 / (mu + n * lams[:, None])
    return (y @ V * gains) @ V.T @ X if d > n else (y @ X @ V * gains) @ V.T


def loo_by_spectrum(spectrum, X, y, lams):
    mu, V = spectrum(X)
    U = X @ V
    gains = 1 / (mu + len(X) * lams[:, None])
    residuals = y - (y @ U * gains) @ U.T
    leverages = gains @ (U**2).T
    return jnp.mean((residuals / (1 - leverages)) ** 2, 1)


# The exact answers.


def thin_svd(X):
    """The SVD, without the singular values that are only rounding."""
    U, sigma, Vt = np.linalg.svd(X, full_matrices=False)
    kept = sigma > max(X.shape) * np.finfo(X.dtype).eps * sigma[0]
    return U[:, kept], sigma[kept], Vt[kept]


def exact_path(X, y, lams):
    U, sigma, Vt = thin_svd(X)
    return (y @ U * sigma / (sigma**2 + len(X) * lams[:, None])) @ Vt


def exact_loo(X, y, lams):
    U, sigma, _ = thin_svd(X)
    shrinkage = sigma**2 / (sigma**2 + len(X) * lams[:, None])
    residuals = y - (y @ U * shrinkage) @ U.T
    leverages = shrinkage @ (U**2).T
    return np.mean((residuals / (1 - leverages)) ** 2, 1)


class Job(NamedTuple):
    """Its functions are all of (X, y, lams)."""

    ours: Callable
    peers: Mapping[str, Callable]
    exact: Callable
    length: int = 1  # How many λ.
    wide: bool = False  # Whether X is transposed.


def one_solve(X, y, lams):
    return tj.ridge(X, y, lams[0]).coef[None]


def path(X, y, lams):
    return tj.ridge(X, y, lams).coef


def loo(X, y, lams):
    return tj.evaluate(X, y, lams, tj.criteria.LOO())


SPECTRA = {"E": gram_spectrum, "S": svd_spectrum}
LOO_PEERS = {key: functools.partial(loo_by_spectrum, spectrum) for key, spectrum in SPECTRA.items()}
PATH_PEERS = {key: functools.partial(path_by_spectrum, spectrum) for key, spectrum in SPECTRA.items()}
PATH_PEERS["C"] = functools.partial(path_by_roots, cholesky_root)
SOLVE_PEERS = PATH_PEERS | {"Q": functools.partial(path_by_roots, qr_root)}
JOBS = {
    "one solve, tall": Job(one_solve, SOLVE_PEERS, exact_path),
    "one solve, wide": Job(one_solve, SOLVE_PEERS, exact_path, wide=True),
    f"path of {PATH_LENGTH} λ": Job(path, PATH_PEERS, exact_path, PATH_LENGTH),
    f"LOO at {PATH_LENGTH} λ": Job(loo, LOO_PEERS, exact_loo, PATH_LENGTH),
}


def problem(job, size, column):
    """(X, y, lams) in float32."""
    rng = np.random.default_rng(0)
    X = column.matrix(rng, *size)
    if job.wide:
        X = np.ascontiguousarray(X.T) * np.sqrt(size[1] / size[0])
    signal = X @ rng.standard_normal(X.shape[1])
    y = signal + 0.3 * signal.std() * rng.standard_normal(len(X))
    lams = np.geomspace(column.lam or 1e-6, 1, job.length)
    lams[0] = column.lam
    return cast((X, y, lams), np.float32)


def timed(program, args):
    """(seconds, answer) of a compiled program."""
    call = functools.partial(program, *jax.block_until_ready(jax.device_put(args)))
    first, answer = clock(call)
    return best_time(call, first, BUDGET), answer


def cell(ours, peers, args, exact):
    """Our time over that of the first of `peers` to be right."""
    seconds, answer = timed(ours, args)
    mark = "" if along_path(answer, exact) <= SQRT_EPS else "†"
    for key, peer in peers:
        if along_path(peer(*args), exact) <= SQRT_EPS:
            ratio = seconds / timed(peer, args)[0]
            figure = f"{ratio:.1f}" if ratio < 10 else f"{ratio:.0f}"
            return f"**{figure}**{mark} {key}" if ratio > 2 else f"{figure}{mark} {key}"
    return f"no peer is right{mark}"


def row(job, size):
    """A cell for each column. Each side is compiled once, and the peers are ranked by their time once."""
    sample = problem(job, size, COLUMNS["1e4"])
    ours = jax.jit(job.ours).lower(*sample).compile()
    with jax.enable_x64(True):
        programs = {key: jax.jit(in_float64(f)).lower(*sample).compile() for key, f in job.peers.items()}
    peers = sorted(programs.items(), key=lambda peer: timed(peer[1], sample)[0])
    problems = (problem(job, size, column) for column in COLUMNS.values())
    return [cell(ours, peers, args, job.exact(*cast(args, np.float64))) for args in problems]


def row_name(job_name, size):
    n, d = reversed(size) if JOBS[job_name].wide else size
    return f"{job_name}, {n:,} × {d:,}"


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cliff", description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the rows whose names hold one of these")
    words = parser.parse_args().words or [""]
    rows = {row_name(name, size): (job, size) for name, job in JOBS.items() for size in SIZES}
    names = [name for name in rows if any(word.lower() in name.lower() for word in words)]
    if not names:
        parser.error(f"no row matches {words}. There are: {'; '.join(rows)}")
    jax.config.update("jax_enable_x64", False)
    print(f"{LEGEND}\n\n| job | {' | '.join(COLUMNS)} |\n|{'---|' * (1 + len(COLUMNS))}", flush=True)
    for name in names:
        print(f"| {name} | {' | '.join(row(*rows[name]))} |", flush=True)


if __name__ == "__main__":
    main()
