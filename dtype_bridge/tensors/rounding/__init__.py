"""Other ways to choose codes than rounding each value to the nearest."""
