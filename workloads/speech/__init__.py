"""Private: what the Conformer and DeepSpeech share."""
