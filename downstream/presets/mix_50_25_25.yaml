dropout: {colour_only: 0.5, depth_only: 0.25, both: 0.25}
