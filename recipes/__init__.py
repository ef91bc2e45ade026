"""One script per pretraining method. Copy one to try a new idea."""
