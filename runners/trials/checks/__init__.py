"""Private: what makes sure that a number is true."""
