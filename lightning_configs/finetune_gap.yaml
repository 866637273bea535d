# Fine-tune a backbone under average pooling: the baseline for the other finetune configs.
# The stages are fitted and the head is solved first; then everything is trained.
model:
  recipe: gap
  finetune: true
  lr: 3.0e-4
  backbone_lr: 1.0e-4
data:
  val_fraction: 0.1
trainer:
  max_epochs: 8
  gradient_clip_val: 1.0
