"""What a start resumes from, and building and restoring all that it trains."""
