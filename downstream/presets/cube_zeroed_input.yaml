# After cube_paper: modality dropout zeroes the input image.
encoder: {dropout_placement: before_embedding}
dropout: {colour_only: 0, depth_only: 0.5, both: 0.5}
