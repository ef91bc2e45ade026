"""Everything that depends on the device type."""
