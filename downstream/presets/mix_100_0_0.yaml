dropout: {colour_only: 1, depth_only: 0, both: 0}
