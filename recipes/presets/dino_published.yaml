# DINO's own hyperparameters for ViT-S (Caron et al.), for a large dataset and random initialisation.
# The learning rate is for this batch size.
encoder: {name: vit_small_patch16_224, pretrained: false, depth_weight: 1.0, drop_path: 0.1}
anchor: {weight: 0}
views:
  size: 224
  area: [0.4, 1.0]
  local_count: 8
  local_size: 96
  local_area: [0.05, 0.4]
  aspect: 1.3333333333333333
  colour: {jitter: 0.8, brightness: 0.4, contrast: 0.4, saturation: 0.2, hue: 0.1, grey: 0.2, blur: [1.0, 0.1, 0.5], solarise: [0.0, 0.2, 0.0]}
  depth: {holes: 0, noise: 0, scale: 0}
dino: {prototypes: 65536, hidden_width: 2048, teacher_temperature: [0.04, 0.04], momentum: 0.996, centre_momentum: 0.9, freeze_prototypes: 0.01}
train: {batch_size: 512, epochs: 100}
optimiser:
  name: adamw
  lr: 1.0e-3  # 5e-4 × 512 / 256
  head_lr: null
  weight_decay: 0.04
  final_weight_decay: 0.4
  warmup: 0.1
  final_lr_scale: 0.001
  betas: [0.9, 0.999]
  clip: 3.0
  clip_per_tensor: true
