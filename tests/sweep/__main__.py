"""Print the sweep's counts as a Markdown table, and each wrong case."""

import argparse
import collections

import jax
import numpy as np

from .cases import FAMILIES, STRUCTURED

parser = argparse.ArgumentParser(prog="python -m tests.sweep", description=__doc__)
parser.add_argument("words", nargs="*", default=[""], help="only the families whose names hold one of these")
parser.add_argument(
    "--first", type=int, default=0, help="the first seed, for tables that the tests do not see"
)
options = parser.parse_args()
jax.config.update("jax_enable_x64", True)

print("| problems | dtype | cases | right | flagged | wrong |\n|---|---|---|---|---|---|")
for name, family in (FAMILIES | STRUCTURED).items():
    for dtype in (np.float32, np.float64) if any(word in name for word in options.words) else ():
        outcomes = list(family.outcomes(dtype, range(options.first, options.first + family.tables)))
        counts = collections.Counter(outcome.verdict for outcome in outcomes)
        cells = name, dtype.__name__, len(outcomes), counts["right"], counts["flagged"], counts["wrong"]
        print("|", " | ".join(map(str, cells)), "|", flush=True)
        for outcome in outcomes:
            if outcome.verdict == "wrong":
                print(f"  {outcome.quantity}, {outcome.detail}")
