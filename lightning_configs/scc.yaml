# Spatial Coordinate Coding with the colour pyramid and Opponent SIFT, under a chi-squared SVM.
# For coordinate coding alone, use opponent: false and color_levels: 1.
model:
  recipe: scc
  settings:
    opponent: true
    color_levels: 3
