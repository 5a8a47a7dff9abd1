"""What the Conformer and DeepSpeech share."""
