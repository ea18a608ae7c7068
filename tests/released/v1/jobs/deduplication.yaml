# Groups of similar rows, within which near-duplicates are cheap to find. Every row takes part in the fit.
# To try it: python pipelines/sample_data.py shards demo/shards
input: ../demo/shards/part-*.npy  # in natural order: part-2 before part-10
output: ../demo/deduplication
label_format: parquet             # id (here the row number), label, distance

n_clusters: 200                   # a few hundred to a few thousand rows in each
metric: cosine
max_iter: 20
seed: 0

resume: true                      # a requeued job carries on
# cluster: ../cluster.yaml        # without it: this machine's GPUs, or else its CPUs
