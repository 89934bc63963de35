# @package _global_
# The RRM paper's translation model and training settings, for fairseq-hydra-train:
#
#   fairseq-hydra-train --config-dir "$PWD/examples/hydra" --config-name rrm_iwslt14 \
#     common.user_dir="$(divgen path)" task.data="$PWD/data-bin"
#
# The paper trains twice. First train the baseline, with criterion.rrm_alpha=0. Then initialize the token
# embeddings from it, with model.token_table_from="$PWD/baseline/checkpoint_last.pt".
#
# Hydra moves into a new folder under outputs/ before it trains, so paths must be absolute.
# The data needs a joined dictionary.

task:
  _name: translation
  data: ???

model:
  _name: local_joint_attention_iwslt_de_en
  compute_dtype: auto
  token_table_from: null  # the baseline's checkpoint

criterion:
  _name: rrm_cross_entropy
  rrm_alpha: 0.3
  label_smoothing: 0.1

dataset:
  max_tokens: 4000

optimizer:
  _name: fused_adam
  adam_betas: (0.9, 0.98)
  adam_eps: 1.0e-9
  weight_decay: 0.0001

optimization:
  lr: [0.001]
  max_update: 85000

lr_scheduler:
  _name: inverse_sqrt
  warmup_updates: 4000
  warmup_init_lr: 1.0e-7

checkpoint:
  keep_last_epochs: 10
