# After cube_paper: the original backbone.
encoder: {name: dla34.in1k, drop_path: 0}
