"""This process: its signals, its signs of life, its crash log and its memory."""
