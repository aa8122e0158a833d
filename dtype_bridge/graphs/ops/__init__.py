"""One file for each operator, and what they share."""
