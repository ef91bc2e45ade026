dropout: {colour_only: 0.25, depth_only: 0.25, both: 0.5}
