"""`compare` and `compare_samplers`."""
