"""The route for a convolution that a fast transform diagonalizes."""
