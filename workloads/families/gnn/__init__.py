"""The graph network that predicts properties of molecules."""
