"""The sampler, the driver loop, and comparisons of designs."""
