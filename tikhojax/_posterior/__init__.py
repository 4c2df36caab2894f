"""The posterior of a fit: Gaussian under the squared loss, and else by Laplace's approximation."""
