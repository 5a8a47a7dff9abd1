"""DeepSpeech, whose LSTMs transcribe speech."""
