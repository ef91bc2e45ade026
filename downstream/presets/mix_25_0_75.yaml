dropout: {colour_only: 0.25, depth_only: 0, both: 0.75}
