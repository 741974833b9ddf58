"""Exact error at a finite horizon, power, and tuning by gradient."""
