# Barlow Twins' own hyperparameters (Zbontar et al.), for a large dataset and random initialisation.
# They were tuned for ResNet-50; there is no published ViT recipe. The learning rates are for this batch size.
encoder: {name: vit_small_patch16_224, pretrained: false, depth_weight: 1.0, drop_path: 0.1}
anchor: {weight: 0}
views:
  size: 224
  area: [0.08, 1.0]
  aspect: 1.3333333333333333
  colour: {jitter: 0.8, brightness: 0.4, contrast: 0.4, saturation: 0.2, hue: 0.1, grey: 0.2, blur: [1.0, 0.1, 0.5], solarise: [0.0, 0.2, 0.0]}
  depth: {holes: 0, noise: 0, scale: 0}
barlow: {width: 8192, redundancy: 0.0051}
train: {batch_size: 2048, epochs: 1000}
optimiser:
  name: lars
  lr: 1.6  # 0.2 × 2048 / 256
  vector_lr_scale: 0.024  # 0.0048 / 0.2
  head_lr: null
  weight_decay: 1.0e-6
  warmup: 0.01
  final_lr_scale: 0.001
  clip: null
