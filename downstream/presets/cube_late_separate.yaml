# After cube_paper: a backbone for each modality.
encoder: {fusion: late_separate}
