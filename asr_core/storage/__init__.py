"""Files that survive a crash or a full disk, and reading text as people save it."""
