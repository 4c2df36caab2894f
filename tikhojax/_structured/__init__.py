"""Systems and factors for matrices with structure: bands, convolutions and sparsity."""
