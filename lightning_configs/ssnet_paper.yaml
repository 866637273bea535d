# SSNet's Algorithm 1 as printed, on VGG-16's last convolution. For the CL-FV baseline, use pooling: plain.
model:
  recipe: ssnet_paper
  backbone: vgg16.tv_in1k
  settings:
    saliency_ratio: 0.8
    lambda1: 100.0
    lambda2: 100.0
    pooling: wsomp
