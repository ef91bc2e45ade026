# The default recipe for a rig whose depth is never wrong or occluded: the model relies on depth more.
dropout: {colour_only: 0.1, depth_only: 0.2, both: 0.7}
views:
  hazards: {misregistration: 0, hue: 0, occlusion: 0}
