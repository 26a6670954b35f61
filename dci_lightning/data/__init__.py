"""Records, batches and answer normalization."""
