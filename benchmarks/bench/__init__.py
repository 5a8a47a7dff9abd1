"""Training throughput and memory, beside a plain implementation and a peer."""
