# Sixteen colours for two photographs. `make demo` writes the input, then runs this.
# Paths are relative to this file.
input: ../demo/photographs.zarr
output: ../demo/colours
n_clusters: 16
seed: 0
backend: cpu
workers: 2
memory_limit: 1GB
