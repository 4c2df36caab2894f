"""Objects that each release pickled, and what it answered."""
