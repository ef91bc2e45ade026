# The pretraining of RGB-D Cube R-CNN (Piekenbrinck et al.): plain Barlow Twins with its published views.
encoder:
  name: vit_small_patch16_224.augreg_in1k
  depth_encoding: inverse
  depth_weight: 1.0
  drop_path: 0.1
dropout: {colour_only: 0.25, depth_only: 0.25, both: 0.5}
anchor: {weight: 0}
views:
  size: 224
  area: [0.08, 1.0]
  aspect: 1.3333333333333333
  colour: {jitter: 0.8, brightness: 0.4, contrast: 0.4, saturation: 0.2, hue: 0.1, grey: 0.2, blur: [1.0, 0.1, 0.5], solarise: [0.0, 0.2, 0.0]}
  depth: {holes: 0, noise: 0, scale: 0}
barlow: {width: 8192, redundancy: 0.0051}
# The paper gives no optimiser settings, batch size or length: these are ours.
train: {batch_size: 32, epochs: 100}
optimiser: {name: adamw, lr: 5.0e-5, depth_lr: 1.0e-3, head_lr: 1.0e-3, weight_decay: 0.05, betas: [0.9, 0.999], clip: null}
