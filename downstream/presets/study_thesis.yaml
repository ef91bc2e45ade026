# The thesis's sizes, with a run for each of its training sets: 273 runs, meant for a GPU.
repeats: 3
side: 400
frames: 200
test_frames: 50
epochs: 40
training_sets: [midway, close, far, medium, whole, coloured, textured]
extremes: false
mit: b1
dformer: small
flags: ["--optimiser.warmup=0.25", "--balance=0", "--views.size=[400,400]", "--views.zoom=[0.5,1.75]"]
