"""What everything else stands on: arrays, status, `jit`, batching, derivative rules, and the loop."""
