"""A path to a `FrameDataset`."""
