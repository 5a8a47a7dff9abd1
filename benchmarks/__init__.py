"""Private: the speed and serving benchmarks behind bench, plan, compare, suite and infer."""
