# Where daskkm runs: `daskkm fit ... --cluster cluster.yaml`, or `start_cluster("cluster.yaml")`.
# Every key is optional, and paths are relative to this file. docs/clusters.md has the details.

# auto        one worker for each GPU of this machine; CPU workers if there is none
# local       CPU workers on this machine
# local-cuda  one dask-cuda worker for each GPU of this machine
# scheduler   a Dask cluster that is already running
# slurm       jobs in a SLURM queue, with one dask-cuda worker for each GPU
kind: auto

# workers: 2                 # default: one a GPU, or enough for all cores
# memory_limit: 8GB          # host memory of each worker; default: an equal part of the machine's

# CPU workers
# threads: 4                 # of each worker

# GPU workers
# devices: [0, 1]            # numbers among the visible GPUs, or UUIDs; default: all
# rmm_pool_size: 20GB        # of each GPU; needs the package rmm. Default: CuPy's own pool

# Everything listens on 127.0.0.1 unless host or interface says otherwise.
# The cluster admits only the process that started it. The dashboard is open to all who can reach it.
# host: 10.0.0.5
# interface: ib0
# dashboard: 8787            # a port on 127.0.0.1, or HOST:PORT; needs the package bokeh

# local_directory: /scratch  # for Dask's temporary files
# worker_ttl: 60s            # a worker that is silent for this long is restarted
# log_level: warning         # of Dask's own messages; default: none

# kind: scheduler takes one of these, and no other key.
# address: tcp://10.0.0.5:8786
# scheduler_file: scheduler.json

# kind: slurm needs memory_limit, and host or interface. `workers` is the number of GPUs in all.
# slurm:
#   gpus_per_job: 4          # 0 gives one CPU worker a job
#   gpu_type: h100
#   cores_per_worker: 8      # they read and decompress
#   partition: gpu
#   account: my-project
#   walltime: 04:00:00
#   queue_wait: 24h          # for the first worker; the others join as they begin
#   log_directory: logs
#   key_directory: /shared/me             # for the cluster's key; all nodes must see it. Default: your home
#   python: /opt/envs/daskkm/bin/python   # default: the one that runs daskkm
#   directives: ["--qos=high"]            # further #SBATCH lines
#   prologue: ["module load cuda"]        # shell commands before the worker starts
