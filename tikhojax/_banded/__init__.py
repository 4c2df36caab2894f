"""Routes for banded problems and long splines."""
