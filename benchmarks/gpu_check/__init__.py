"""`make gpu-check`: all that only a GPU can show, in one command."""
