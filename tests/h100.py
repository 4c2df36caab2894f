"""The process that test_h100.py starts: it compiles the main workloads for an H100, and needs no card.

`python -m tests.h100 [names]` prints each program's memory and outline as JSON. It needs `ptxas` and JAX's
CUDA plug-in. Nothing is run or autotuned, so it says nothing of time.
"""

import json
import re
import sys

import jax
import numpy as np
from jax.experimental import topologies

import tikhojax as tj

# The published figures of the H100 SXM, under XLA's names.
CARD = dict(
    core_count=132,
    fpus_per_core=128,
    clock_rate_ghz=1.98,
    device_memory_size=80 * 2**30,
    memory_bandwidth=3350 * 10**9,
    l2_cache_size=50 * 2**20,
    threads_per_warp=32,
    threads_per_block_limit=1024,
    threads_per_core_limit=2048,
    registers_per_block_limit=2**16,
    registers_per_core_limit=2**16,
    shared_memory_per_block=48 * 2**10,
    shared_memory_per_block_optin=227 * 2**10,
    shared_memory_per_core=228 * 2**10,
    block_dim_limit_x=2**31 - 1,
    block_dim_limit_y=2**16 - 1,
    block_dim_limit_z=2**16 - 1,
    cuda_compute_capability="{ major: 9 }",
)
LOGISTIC, STEPS = tj.losses.Logistic(), np.arange(10, 1001, 10)


def weighted_path(X, y, lam):
    return tj.ridge(X, y, lam, intercept=True, sample_weight=abs(y))


def descent(X, y, lam):
    return tj.gradient_descent(X, y, lam, STEPS, loss=LOGISTIC, step_size=0.1).coef


# A function of X, y and a grid; the shape of X; and the length of the grid.
WORKLOADS = {
    "path": (weighted_path, (3_000_017, 1000), 100),
    "leave-one-out": (lambda X, y, lam: tj.select(X, y, lam, intercept=True), (10**6, 1000), 100),
    "many": (jax.vmap(tj.ridge, (0, 0, None)), (10_000, 200, 40), 20),
    "descent": (descent, (10**6, 100), 32),
    "conjugate gradients": (lambda X, y, lam: tj.conjugate_gradient(X, y, lam, STEPS).coef, (10**5, 500), 8),
    "LSQR": (lambda X, y, lam: tj.ridge(X, y, lam, method="cg").coef, (10**5, 500), 32),
    "logistic": (lambda X, y, lam: tj.tikhonov(X, y, lam, loss=LOGISTIC).coef, (200_000, 500), 50),
}


def outline(text):
    """Each loop, branch and cuSOLVER call, with those that enclose it. 0 trips means an unknown count."""
    pieces = (re.match(r"(?:ENTRY )?%(\S+)(.*)", piece, re.DOTALL) for piece in text.split("\n\n"))
    bodies = {piece[1]: piece[2] for piece in pieces if piece}

    def inside(name):
        for line in bodies[name].splitlines():
            if solver := re.search(r'custom_call_target="cusolver_(\w+?)_', line):
                shapes = re.findall(r"f(?:32|64)\[([\d,]+)\]", line)
                yield {"kind": solver[1], "shape": max((sides(s) for s in shapes), key=np.prod)}
            elif " while(" in line:
                trips, body = re.search(r'"n":"(\d+)"', line), re.search(r"body=%([^\s,]+)", line)[1]
                yield {"kind": "loop", "trips": int(trips[1]) if trips else 0, "inside": [*inside(body)]}
            elif " conditional(" in line:
                names = re.findall(r"%([^\s,}]+)", line.split("_computation", 1)[1].split("metadata")[0])
                yield {"kind": "branch", "inside": [item for name in names for item in inside(name)]}

    def sides(text):
        return [int(side) for side in text.split(",")]

    return list(inside(re.search(r"ENTRY %(\S+)", text)[1]))


def main(names):
    jax.config.update("jax_platforms", "cpu")
    jax.devices()
    jax.default_backend = lambda: "gpu"
    fields = " ".join(f"{name}: {value}" for name, value in CARD.items())
    target = f'platform_name: "CUDA" dnn_version_info {{ major: 9 }} gpu_device_info {{ {fields} }}'
    card = topologies.get_topology_desc(platform="cuda", target_config=target, topology="1x1x1").devices[0]
    sharding, found = jax.NamedSharding(jax.sharding.Mesh([card], "card"), jax.P()), {}
    for name in names:
        function, shape, count = WORKLOADS[name]
        shapes = [
            jax.ShapeDtypeStruct(s, np.float32, sharding=sharding) for s in (shape, shape[:-1], (count,))
        ]
        program = jax.jit(function).lower(*shapes).compile()
        gigabytes = program.memory_analysis().temp_size_in_bytes / 1e9
        found[name] = {"gigabytes": gigabytes, "outline": outline(program.as_text())}
    print(json.dumps(found))


if __name__ == "__main__":
    main(sys.argv[1:] or WORKLOADS)
