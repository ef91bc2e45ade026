"""Batched inference, metrics and the linear probe."""
