"""The ways to score a grid by a criterion, and the line of the plan that chooses among them."""
