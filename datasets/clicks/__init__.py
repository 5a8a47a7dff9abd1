"""Private: rows of a label, numbers and categories, such as click logs."""
