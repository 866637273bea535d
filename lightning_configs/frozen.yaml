# SSNet on a frozen backbone: descriptors are computed once and the head is solved. This is what `ssnet fit` does
# with no config.
model:
  recipe: ssnet
  backbone: convnext_tiny.fb_in22k
