dropout: {colour_only: 0, depth_only: 0, both: 1}
