"""The state of this process: its heartbeat, its crash log, its cores and its memory."""
