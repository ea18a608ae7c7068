# The rows that nearly repeat an earlier one, as comparing all pairs would find them.
# To try it: python pipelines/sample_data.py shards demo/shards
command: dedup
input: ../demo/shards/part-*.npy  # in natural order: part-2 before part-10
output: ../demo/deduplication

threshold: 0.95                   # cosine similarity
# keep: [text, url]               # columns of a Parquet input, for the result and the report's examples

resume: true                      # a requeued job carries on
# cluster: ../cluster.yaml        # without it: this machine's GPUs, or else its CPUs
