"""Sizing a run for GPUs or a TPU slice without having them."""
