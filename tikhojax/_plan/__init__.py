"""The plan that chooses a route, and the problem that carries it through a call."""
