"""Programs that drive a server from outside. Nothing in the server imports them."""
