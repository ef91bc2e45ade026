"""Cube R-CNN: a region proposal network, a 2D box head and a cube head."""
