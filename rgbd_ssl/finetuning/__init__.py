"""The settings and data that the downstream tasks have in common."""
