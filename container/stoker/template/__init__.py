"""The template process, which loads what a fork can carry and then forks the workers."""
