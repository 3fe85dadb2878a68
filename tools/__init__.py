"""Benchmarks, and the baselines that they compare with. Not part of the installed package."""
