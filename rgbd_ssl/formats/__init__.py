"""Versions of the stored formats, and the migrations between them."""
