"""Private: DeepSpeech, whose LSTMs transcribe speech."""
