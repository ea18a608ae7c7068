# From a crawl to a dataset: de-duplicate, decontaminate, find topics, sample them evenly, and export.
# To try it: python pipelines/sample_data.py corpus demo/corpus

# Each of these keys holds for the steps that take it.
input: ../demo/corpus/crawl       # Parquet, in folders such as lang=de
keep: [text, quality]             # for the reports; export writes every column
seed: 0
resume: true                      # finished steps are skipped, and a requeued job carries on
# cluster: ../cluster.yaml        # without it: this machine's GPUs, or else its CPUs

steps:
  - command: dedup
    threshold: 0.95               # cosine similarity
    prefer: quality               # of rows that are alike, the best is kept
    against: ../demo/corpus/benchmark.parquet  # rows like these are dropped too
    output: ../demo/curation/clean

  - command: fit
    exclude: ../demo/curation/clean
    n_clusters: 60
    levels: [6]
    metric: cosine
    label_format: parquet
    output: ../demo/curation/topics

  - command: sample
    result: ../demo/curation/topics
    size: 1200
    output: ../demo/curation/sample

  - command: export
    select: [../demo/curation/sample, ../demo/curation/topics]
    partition_by: lang
    output: ../demo/curation/dataset
