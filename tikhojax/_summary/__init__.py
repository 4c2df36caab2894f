"""The summary of a stream of rows, and the few rows that stand in for it."""
