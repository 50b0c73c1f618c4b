"""The process that turns gRPC calls into HTTP requests to the front. Nothing imports it."""
