"""The family of the workloads that users define in a .py file."""
