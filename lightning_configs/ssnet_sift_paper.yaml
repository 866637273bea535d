# SSNet's Algorithm 1 as printed, on dense SIFT. docs/papers.md gives the settings of each row of the paper's tables.
model:
  recipe: ssnet_sift_paper
  settings:
    encoder: fisher
    saliency_ratio: 0.8
    lambda1: 100.0
    lambda2: 10.0
    pooling: wsomp
