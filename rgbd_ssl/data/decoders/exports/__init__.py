"""The export formats of labelling tools. Each 2D format is a module with `can_parse` and `parse_export`."""
