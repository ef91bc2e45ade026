# The published protocol of DFormer and CMX on NYUv2. The scale is sampled from a range here, not from six values.
# It has no layer-wise learning rate decay, but DINOv2 keeps its default: --optimiser.layer_decay 1 disables that.
dropout: {colour_only: 0, depth_only: 0, both: 1}
balance: 0
segmenter: {side: 480}
views:
  size: [480, 640]
  zoom: [0.5, 1.75]
  colour: {jitter: 0, grey: 0}
  depth: {holes: 0, noise: 0, scale: 0}
  hazards: {depth_range: 0, depth_noise: 0, light: 0, background: 0, misregistration: 0, hue: 0, occlusion: 0}
train: {batch_size: 8, epochs: 500}
optimiser: {lr: 6.0e-5, head_lr: null, betas: [0.9, 0.999], schedule: poly, warmup: 0.02, clip: null}
eval: {scales: [0.5, 0.75, 1.0, 1.25, 1.5], flip: true, sliding: true}
