"""Rows, λ and targets on several devices, and on two hosts."""

import contextlib
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tikhojax as tj

from .emulation import quick_environment
from .helpers import direct_ridge, error
from .sharded import LAMS, RUNS, N, X, y

pytestmark = pytest.mark.timeout(600)  # One process does the work of all the tests here.


def findings(*arguments):
    """Run sharded.py once for each list of arguments, all at once, and stop them whatever happens."""
    # With no proxy, the hosts' traffic stays on the loopback interface.
    env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    options = dict(
        cwd=Path(__file__).parents[1], env=env | {"JAX_PLATFORMS": "cpu"} | quick_environment(), text=True
    )
    with contextlib.ExitStack() as stack:
        processes = []
        for words in arguments:
            command = [sys.executable, "-m", "tests.sharded", *words]
            process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        outputs = [process.communicate(timeout=580) for process in processes]
    assert all(process.returncode == 0 for process in processes), [output[1] for output in outputs]
    return [json.loads(output[0].splitlines()[-1]) for output in outputs]


@pytest.fixture(scope="module")
def four_devices():
    return findings([])[0]


@pytest.mark.parametrize(("job", "kind"), RUNS)
def test_sharded_rows_give_the_same_answer_and_stay_where_they_are(four_devices, job, kind):
    found = four_devices[f"{job}-{kind}"]
    assert found["error"] < 1e-10
    # The work is divided, and no exchange is as large as even one column of one device's rows.
    assert found["exchanged"] and max(found["exchanged"]) < N / 4


@pytest.mark.parametrize("kind", ["Explicit", "Auto"])
def test_lam_and_targets_are_sharded_too(four_devices, kind):
    found = four_devices[f"grid-{kind}"]
    assert found["error"] < 1e-12 and found["shard"] == [2, 5, 1]


def test_seeds_and_a_grid_inside_shard_map(four_devices):
    errors = four_devices["shard_map"]
    assert errors["plain call"] < 1e-12 and errors["gradient"] < 1e-12 and errors["tune"] < 1e-6


def test_tune_and_a_function_as_a_kernel_on_explicit_axes(four_devices):
    assert four_devices["own code"] < 1e-8


def test_two_hosts():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    scores = tj.evaluate(X, y, LAMS, intercept=True)
    w, _ = direct_ridge(X, y, N * LAMS[np.argmin(scores)], intercept=True)
    for found in findings([address, "0"], [address, "1"]):
        assert error(found["coef"], w) < 1e-12 and error(found["scores"], scores) < 1e-12
