"""What the runs show of one entry against another, and how surely."""
