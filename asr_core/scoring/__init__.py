"""Error rates, and how far they can be trusted."""
