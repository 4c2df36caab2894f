"""Objects that the release pickled, and what it answered."""
