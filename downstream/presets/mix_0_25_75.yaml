dropout: {colour_only: 0, depth_only: 0.25, both: 0.75}
