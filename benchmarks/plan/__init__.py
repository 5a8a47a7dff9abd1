"""Compiling a step for a TPU slice without having one."""
