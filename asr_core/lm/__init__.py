"""N-gram language models and lexicons."""
