# SSNet on a frozen backbone: descriptors are computed once and the head is solved. This is what `ssnet fit` does
# with no config.
model:
  recipe: ssnet
  backbone: resnet50
