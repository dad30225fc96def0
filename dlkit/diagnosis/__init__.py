"""`diagnose`: stages, hotspots and findings."""
