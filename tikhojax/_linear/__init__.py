"""The linear systems of ridge, and their factors."""
