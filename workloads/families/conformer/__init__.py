"""The Conformer, which transcribes speech."""
