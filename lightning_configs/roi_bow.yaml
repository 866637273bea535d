# RoI-BoW: colour and texture words of the cells on key points, beside those of a grid over the rest. No download.
model:
  recipe: roi_bow
  settings:
    grid_size: 8
    keypoints: 96
    roi_weight: 0.25
