"""From the data plan to batches: sampling, reading, loader workers and collation."""
