"""Images of depth, features and boxes."""
