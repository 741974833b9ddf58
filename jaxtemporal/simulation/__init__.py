"""Random numbers, the sampler, the driver loop, and its layout over devices."""
