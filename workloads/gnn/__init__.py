"""Private: the graph network that predicts properties of molecules."""
