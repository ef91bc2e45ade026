"""Writing one dataset from another."""
