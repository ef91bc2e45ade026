# RGB-D Cube R-CNN (Piekenbrinck et al.) on Omni3D_IN: Swin-T, early fusion, no modality dropout.
# The other cube_* presets are changes to this one: --config cube_paper --config cube_vit ...
data: {split: train+val, short_side: 640}
eval: {split: test}
encoder:
  name: swin_tiny_patch4_window7_224.ms_in1k
  depth_encoding: inverse
  depth_weight: 1.0
  drop_path: 0.2
dropout: {colour_only: 0, depth_only: 0, both: 1}
detector:
  head: cube
  side: 512
  distance: virtual
  width: 256
  hidden: 1024
  anchor: 32
  candidates: [2000, 1000]
  proposals: 1000
  rois: 512
views:
  zoom: [0.5, 1.25]
  empty_frames: false
  colour: {jitter: 0, grey: 0}
  depth: {holes: 0, noise: 0, scale: 0}
train: {batch_size: 64, steps: 116000}
optimiser: {name: sgd, lr: 0.04, head_lr: null, layer_decay: 1.0, weight_decay: 1.0e-4, schedule: step, warmup: 0.03125, clip: null}
