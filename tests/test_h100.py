"""What the main workloads would do on an H100, read from the programs that are compiled for one."""

import functools
import importlib.util
import json
import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.skipif(
        not importlib.util.find_spec("jax_cuda13_plugin"),
        reason='needs the CUDA plug-in: pip install "jax[cuda13-local]"',
    ),
    pytest.mark.skipif(not shutil.which("ptxas"), reason="needs `ptxas`, from the CUDA toolkit"),
]


@functools.cache
def compiled(name):
    command, env = [sys.executable, "-m", "tests.h100", name], os.environ | {"JAX_PLATFORMS": "cpu"}
    done = subprocess.run(command, cwd=Path(__file__).parents[1], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])[name]


def everything(items):
    for item in items:
        yield item
        yield from everything(item.get("inside", []))


def waits(item):
    return item["kind"] == "branch" or item.get("trips") == 0


def solvers(items):
    return [item for item in everything(items) if "shape" in item]


def always_called(outline):
    """The solver calls that are under no branch and in no loop."""
    return [item["kind"] for item in outline if "shape" in item]


def strides(outline):
    """For each loop that waits and holds no other wait or solver, the steps that it takes between waits."""
    loops = [item["inside"] for item in everything(outline) if item.get("trips") == 0]
    innermost = [
        inside for inside in loops if not any(map(waits, everything(inside))) and not solvers(inside)
    ]
    return [max((item["trips"] for item in inside), default=1) for inside in innermost]


def test_a_path_beside_twelve_gigabytes():
    """X has more than 2³¹ entries, a prime number of rows, and weights."""
    found = compiled("path")
    assert found["gigabytes"] < 1
    assert max(math.prod(call["shape"]) for call in solvers(found["outline"])) < 2**25


def test_leave_one_out_beside_four_gigabytes():
    found = compiled("leave-one-out")
    assert found["gigabytes"] < 5 and always_called(found["outline"]) == ["syevd"]


def test_many_problems_share_one_call_and_only_the_hard_ones_are_factored_again():
    found = compiled("many")
    assert found["gigabytes"] < 1 and always_called(found["outline"]) == ["syevd"]
    batched = [call["kind"] for call in solvers(found["outline"]) if 10_000 in call["shape"]]
    assert batched == ["syevd", "potrf"]  # The second looks for null modes, if some problem has a weak one.


@pytest.mark.parametrize("name", ["descent", "conjugate gradients", "LSQR"])
def test_an_iteration_waits_once_in_eight_steps(name):
    outline = compiled(name)["outline"]
    assert set(strides(outline)) == {8} and not solvers(outline)
    loops = [item for item in everything(outline) if item["kind"] == "loop"]
    assert not any(item["kind"] == "branch" for loop in loops for item in everything(loop["inside"]))


def test_the_inner_solves_of_newtons_method_wait_once_in_eight_steps():
    found = compiled("logistic")
    newton = [item for item in everything(found["outline"]) if item.get("trips") == 0][::-1]
    newton = next(item for item in newton if len(strides(item["inside"])) == 3)
    # Conjugate gradients, the line search, and a step that is taken at most once.
    assert sorted(strides(newton["inside"])) == [1, 8, 8] and found["gigabytes"] < 2
