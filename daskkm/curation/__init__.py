"""What follows clustering in an embedding job: partitions, duplicates and balanced samples, out of core."""
