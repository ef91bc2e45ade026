# After cube_paper: two passes through one backbone.
encoder: {fusion: late_shared}
