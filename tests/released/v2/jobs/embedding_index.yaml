# The coarse quantiser of a vector index: centres from a sample, then a list number for every id.
# To try it: python pipelines/sample_data.py embeddings demo/embeddings
# Then, to group the vectors by list: daskkm partition demo/embedding-index demo/embeddings -o demo/lists
command: fit
input: ../demo/embeddings       # a folder of Parquet shards
columns: embedding
ids: id
output: ../demo/embedding-index
label_format: parquet           # id, label, distance

n_clusters: 256
metric: cosine
sample_size: 32768              # 40 to 256 rows for each centre is usual
max_iter: 10
seed: 0

resume: true                    # a requeued job carries on
# cluster: ../cluster.yaml      # without it: this machine's GPUs, or else its CPUs
