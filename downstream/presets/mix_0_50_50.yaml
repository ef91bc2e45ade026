dropout: {colour_only: 0, depth_only: 0.5, both: 0.5}
