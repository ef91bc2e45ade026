"""One file to arrays: colour, depth, labels and calibration."""
