"""What everything else stands on: arrays, linear algebra, batching, derivative rules, status."""
