"""How a workload is described, and how it is timed.

A module of this package lists its workloads in `WORKLOADS`. Each runs in a process of its own, with
float64 enabled, so that compile time and peak memory are its alone.
"""

import contextlib
import importlib
import resource
import signal
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from .floor import Work, floor

PATIENCE = 15  # On an accelerator, a peer is stopped after so many seconds, and left out.


def relative_error(ours, theirs):
    """The worst relative error, in the Euclidean norm, among matching arrays."""
    pairs = zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True)
    return float(
        np.max([np.linalg.norm(np.ravel(a) - np.ravel(b)) / np.linalg.norm(np.ravel(b)) for a, b in pairs])
    )


class Trial(NamedTuple):
    """One workload, with its data made."""

    ours: Callable  # Called as ours(*args), under jax.jit unless `jit` is off.
    args: tuple  # Put on the device before the clock starts.
    # Each takes no argument, and imports what it needs: one that is not installed is skipped. The ratio
    # is to the fastest. A peer written in JAX jits itself; its compile time is left out, as ours is.
    peers: Mapping[str, Callable[[], Any]]
    error: Callable[[Any, Any], float] = relative_error  # Of our answer and a peer's (None if no peer ran).
    tolerance: float = 1e-6
    work: Work | None = None  # What the method cannot avoid.
    jit: bool = True  # Off: `ours` is called as it is, and `args` stay on the host.
    note: Callable[[Any], str] | None = None  # One more finding, from our answer.


class Workload(NamedTuple):
    name: str  # With the sizes used on a CPU.
    build: Callable[[bool], Trial]  # Told whether to use the larger sizes of an accelerator.
    aim: float | None = None  # The peer's time over ours.
    cold: bool = False  # Whether to time only the first call of each side, in fresh processes.


def correlated(rng, n, d, smallest=0.01):
    """Rows whose covariance has a random basis, and singular values that fall from 1 to `smallest`."""
    rotation = np.linalg.qr(rng.standard_normal((d, d)))[0]
    return rng.standard_normal((n, d)) @ (np.geomspace(1, smallest, d)[:, None] * rotation)


def clock(function):
    """(seconds, result) of one call."""
    start = time.perf_counter()
    result = jax.block_until_ready(function())
    return time.perf_counter() - start, result


def best_time(function, first):
    """The least time of the calls that fit in about two seconds, after a `first` that took so long.

    A call of over ten seconds is not repeated: warming up is lost in it.
    """
    if first > 10:
        return first
    times = [clock(function)[0]]
    while sum(times) < 2 and len(times) < 200:
        times.append(clock(function)[0])
    return min(times)


@contextlib.contextmanager
def deadline(seconds):
    """Raise TimeoutError after so long, or never if that is 0."""

    def expire(*_):
        raise TimeoutError

    signal.signal(signal.SIGALRM, expire)
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)


def peak_bytes():
    """The most that the accelerator has held, or on a CPU the whole process."""
    stats = jax.local_devices()[0].memory_stats()
    if stats:
        return stats["peak_bytes_in_use"]
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def first_call(workload, peer=None):
    """(seconds, answer) of our first call, or of a peer's, in a process that has compiled nothing."""
    jax.config.update("jax_enable_compilation_cache", False)
    trial = workload.build(jax.default_backend() != "cpu")
    # Start-up is left out: the compiler's, and the import by which JAX finds LAPACK when it first needs it.
    importlib.import_module("scipy.linalg")
    jax.jit(lambda x: x + 1)(np.ones(1)).block_until_ready()
    seconds, answer = clock(trial.peers[peer] if peer else lambda: trial.ours(*trial.args))
    return seconds, jax.device_get(answer)


def measure_cold(workload, fresh, peers=True):
    """The row of a cold workload. `fresh(peer)` is `first_call` in a new process."""
    trial = workload.build(False)
    sides = [None, *trial.peers] if peers else [None]
    rounds = [{side: fresh(side) for side in sides} for _ in range(3)]  # In turn, as the load may drift.
    times = {side: float(np.median([calls[side][0] for calls in rounds])) for side in sides}
    row = {"name": workload.name, "aim": workload.aim, "ours": times.pop(None)}
    if times:
        row["peer"] = min(times, key=times.get)
        row["theirs"] = times[row["peer"]]
        row["error"] = float(np.max([trial.error(c[None][1], c[peer][1]) for c in rounds for peer in times]))
        row["agrees"] = row["error"] <= trial.tolerance
    return row


def measure(workload, peers=True):
    """Everything that the table shows of one workload."""
    large = jax.default_backend() != "cpu"
    trial = workload.build(large)
    function, args, row = trial.ours, trial.args, {"name": workload.name, "aim": workload.aim}
    if trial.jit:
        args = jax.block_until_ready(jax.device_put(args))
        row["compile"], function = clock(lambda: jax.jit(trial.ours).lower(*args).compile())
        row["working"] = function.memory_analysis().temp_size_in_bytes
    first, answer = clock(lambda: function(*args))
    warm = first if trial.jit else clock(lambda: function(*args))[0]  # Otherwise the first call compiled.
    row["ours"] = best_time(lambda: function(*args), warm)
    row.setdefault("compile", first - row["ours"])
    row["peak"] = peak_bytes()

    times, errors = {}, []
    for name, peer in trial.peers.items() if peers else ():
        try:
            with deadline(PATIENCE if large else 0):
                first, theirs = clock(peer)
        except ImportError:
            continue
        except TimeoutError:
            row["note"] = f"{name} was stopped after {PATIENCE} s"
            continue
        times[name] = best_time(peer, first)
        errors.append(trial.error(answer, theirs))
    if times:
        row["peer"] = min(times, key=times.get)
        row["theirs"] = times[row["peer"]]
    elif not trial.peers:
        errors.append(trial.error(answer, None))
    if errors:
        row["error"] = float(np.max(errors))
        row["agrees"] = row["error"] <= trial.tolerance
    if trial.work is not None:
        row["floor"] = floor(trial.work)
    if trial.note is not None:
        row["note"] = trial.note(answer)
    return row
