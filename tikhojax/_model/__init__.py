"""The data, the design matrix that a model makes of them, and the fit."""
