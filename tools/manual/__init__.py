"""The manual: its reference pages, which are generated from the code, and its site."""
