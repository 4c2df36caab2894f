"""Scoring a grid and choosing from it."""
