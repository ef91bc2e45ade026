"""Scripts that load an exported encoder."""
