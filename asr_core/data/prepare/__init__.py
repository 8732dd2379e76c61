"""From a corpus to prepared datasets: manifests, filters and the tokenizer."""
