"""Private: labelled images, from class folders or TFRecords."""
