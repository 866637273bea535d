# RoI-BoW's baseline: colour and texture words of a plain grid. No download.
model:
  recipe: bow
  settings:
    grid_size: 8
