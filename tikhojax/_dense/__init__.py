"""The primal and the dual system of a dense design, their factors, and what is read from those."""
