#!/bin/sh
# The entry point of the image that stands in for TorchServe's.
set -eu

case ${1:-serve} in
serve)
    exec torchserve --start --foreground --disable-token-auth \
        --ts-config /home/model-server/config.properties
    ;;
bash | sh | /bin/bash | /bin/sh)
    # A shell for a person should outlast the servers that are tried in it.
    [ $# -gt 1 ] || exec "$1"
    ;;
esac
exec stoker-entrypoint stoker-supervise "$@"
