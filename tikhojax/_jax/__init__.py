"""All that touches JAX's internals: `jit`, batching, derivative rules, and primitives of our own."""
