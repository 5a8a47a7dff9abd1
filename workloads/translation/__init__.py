"""Private: the encoder-decoder transformer."""
