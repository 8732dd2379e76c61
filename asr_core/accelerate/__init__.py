"""The accelerated path: one fixed shape, compiled blocks, replayed graphs, and their proof."""
