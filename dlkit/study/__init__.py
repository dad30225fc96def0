"""Trials of one workload at many settings, and `sweep`."""
