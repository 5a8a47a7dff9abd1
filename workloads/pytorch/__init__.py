"""Private: any model as a PyTorch workload, in any precision. `workloads.jax` mirrors it."""
