"""Draws path.png. Run it as `python docs/path.py`."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_diabetes

import tikhojax as tj
import tikhojax.plot

X, y = load_diabetes(return_X_y=True, scaled=False)
X, y = ((X - X.mean(0)) / X.std(0))[:350], y[:350]
lams = np.logspace(-4, 2, 200)
path, best = tj.ridge(X, y, lams, intercept=True), tj.select(X, y, lams, intercept=True)

figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.4), width_ratios=[3, 2], layout="constrained")
tikhojax.plot.path(path, labels=["age", "sex", "bmi", "bp", "s1", "s2", "s3", "s4", "s5", "s6"], ax=left)
left.axvline(float(best.parameter), color="black", linestyle=":", linewidth=1)
left.legend(ncols=2, fontsize="small", loc="upper right", columnspacing=1, handlelength=1.2)
left.set_title("Ridge path of the diabetes data")
tikhojax.plot.selection(best, ax=right).set(title="Leave-one-out", ylabel="mean squared error")
figure.savefig(Path(__file__).with_suffix(".png"), dpi=100, metadata={"Software": None})
