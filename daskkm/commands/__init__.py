"""What the commands do with a validated job."""
