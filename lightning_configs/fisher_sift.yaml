# The baseline for ssnet_sift: the improved Fisher vector of the same features.
model:
  recipe: fisher_sift
