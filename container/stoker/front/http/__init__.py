"""Connections, uploads and replies. Nothing here knows what a route means."""
