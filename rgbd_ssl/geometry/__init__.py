"""Cameras, surface normals and 3D boxes. Camera axes: x right, y down, z forward, in metres."""
