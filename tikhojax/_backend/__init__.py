"""The primitives of linear algebra. This package alone knows the platform."""
