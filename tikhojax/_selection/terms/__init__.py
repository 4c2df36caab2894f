"""A λ for each term of a penalty, by Newton's method on a criterion."""
