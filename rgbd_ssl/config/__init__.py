"""Flags and YAML files to settings dataclasses. It names no option of any task."""
