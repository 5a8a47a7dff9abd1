"""ResNet v1.5, of bottleneck blocks."""
