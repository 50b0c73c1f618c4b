"""The routes, with one file for each protocol. None loads code or changes a setting."""
