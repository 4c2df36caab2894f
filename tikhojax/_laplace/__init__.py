"""Laplace's approximation to the fit of any smooth loss: its Hessian, its evidence and its posterior."""
