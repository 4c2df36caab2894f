"""Any convex loss: the objective, Newton's method, and the derivatives of a minimum."""
