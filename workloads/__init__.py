"""Workloads. `spec`, `task`, `precision`, `registry` and the two `*_devices` modules are public, as
far as their `__all__` goes. The rest is private."""
