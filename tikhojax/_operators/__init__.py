"""Routes for a design that is known by its products."""
