"""Private: the Conformer, which transcribes speech."""
