"""What a pickle holds of an object, and what is checked when it is opened."""
