"""Public datasets as they download. Each layout states its own depth unit and cameras."""
