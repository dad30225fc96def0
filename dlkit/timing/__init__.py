"""Timestamps and the figures made from them. Nothing here knows of processes."""
