"""Private: all that the trial loop needs from a framework, behind one interface."""
