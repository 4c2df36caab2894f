"""The linear system (AᴴDA + λΩ)x = b, its factorizations, and the plan that chooses among them."""
