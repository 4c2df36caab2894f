"""Seeded data as people have it, against answers in 150 digits. `python -m tests.sweep` prints the counts."""
