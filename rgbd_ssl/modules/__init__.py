"""What downstream models add to an encoder."""
