# A Snakemake profile for `--profile`. Copy this directory, and set your partition, account and limits.
executor: slurm
slurm-status-command: squeue # sacct requires job accounting; use it if MinJobAge is under 300 s
default-resources:
  # slurm_partition: gpu
  # slurm_account: my-project
  mem_mb: 16000
  runtime: 60 # minutes
set-resources:
  train:
    runtime: 1440
retries: 2 # A job that reaches its time limit resumes from its last checkpoint.
latency-wait: 120 # seconds until a compute node's files are visible on the login node
