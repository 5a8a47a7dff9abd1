"""Private: any model as a JAX workload, in any precision. `workloads.pytorch` mirrors it."""
