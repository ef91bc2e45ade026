# The default recipe without modality dropout (and so without LoRA), depth augmentation or corruptions.
dropout: {colour_only: 0, depth_only: 0, both: 1}
views:
  depth: {holes: 0, noise: 0, scale: 0}
  hazards: {depth_range: 0, depth_noise: 0, light: 0, background: 0, misregistration: 0, hue: 0, occlusion: 0}
