"""Private: the values and services that every part of the runner uses."""
