"""What each operator computes: one file for each, and what they share."""
