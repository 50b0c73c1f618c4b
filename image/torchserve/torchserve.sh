#!/bin/sh
# The command `torchserve`. An image that is built on this one may bring its own entry point.
exec stoker-entrypoint stoker torchserve "$@"
