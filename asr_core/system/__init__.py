"""This process and its machine: signals, threads, logging, memory and resources."""
