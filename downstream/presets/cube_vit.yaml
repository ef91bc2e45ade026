# After cube_paper: ViT-S/16 with a simple feature pyramid.
encoder: {name: vit_small_patch16_224.augreg_in1k, drop_path: 0.1}
detector: {top_down: false, layers: [3, 5, 8, 11]}
