"""The problem, its factorizations and its result."""
