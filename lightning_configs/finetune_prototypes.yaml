# Fine-tune a backbone under the spatial pyramid match kernel against learned prototypes.
# The stages are fitted and the head is solved first; then everything is trained.
model:
  recipe: drop_in
  settings:
    pool: spatial_pyramid_match
  finetune: true
  lr: 1.0e-4
  backbone_lr: 3.0e-5
data:
  val_fraction: 0.1
trainer:
  max_epochs: 8
  gradient_clip_val: 1.0
