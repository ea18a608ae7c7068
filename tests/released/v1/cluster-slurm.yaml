kind: slurm
workers: 8
memory_limit: 64GB
rmm_pool_size: 20GB
interface: ib0
dashboard: 8787
local_directory: /scratch
worker_ttl: 2m
log_level: warning
slurm:
  gpus_per_job: 4
  gpu_type: h100
  cores_per_worker: 6
  partition: gpu
  account: 0042
  walltime: 04:00:00
  queue_wait: 12h
  log_directory: /logs
  python: /opt/envs/daskkm/bin/python
  directives: ["--qos=high"]
  prologue: ["module load cuda"]
