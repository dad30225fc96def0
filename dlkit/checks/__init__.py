"""Whether the data is the same with workers as without."""
