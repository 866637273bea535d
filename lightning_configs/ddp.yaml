# Share the work among all the GPUs of each node. Add it after another config:
#   ssnet fit --config lightning_configs/finetune.yaml --config lightning_configs/ddp.yaml --data.root photos/
# On several nodes, set num_nodes and give --out a folder that all of them can reach.
trainer:
  strategy: ddp
  devices: auto
  num_nodes: 1
