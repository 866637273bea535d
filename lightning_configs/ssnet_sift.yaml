# SSNet on dense SIFT, with the settings that measure best. It needs no download.
model:
  recipe: ssnet_sift
