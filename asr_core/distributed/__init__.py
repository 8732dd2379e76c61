"""Ranks: finding each other, deciding together, and noticing when one is gone."""
