#!/bin/sh
# The image's entry point. `serve` becomes Stoker, as PID 1; anything else runs as a command.
set -eu

# cuda-compat lets this CUDA run on an older driver, and breaks it on a newer one.
use_cuda_compat_if_needed() {
    folder=${CUDA_COMPAT_DIR-/usr/local/cuda/compat}
    version_file=${NVIDIA_DRIVER_VERSION_FILE:-/proc/driver/nvidia/version}
    [ -n "$folder" ] && [ -e "$folder/libcuda.so.1" ] && [ -r "$version_file" ] || return 0

    compat=$(readlink -f "$folder/libcuda.so.1")
    compat=${compat##*/libcuda.so.}
    driver=$(grep '^NVRM' "$version_file" | grep -oE '[0-9]+(\.[0-9]+)+' | head -n 1)
    newest=$(printf '%s\n' "$driver" "$compat" | sort -V | tail -n 1)
    [ -n "$driver" ] && [ "$newest" != "$driver" ] || return 0

    export LD_LIBRARY_PATH="$folder${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
    printf '{"time":"%s","level":"info","event":"cuda_compat_used","driver":"%s","compat":"%s"}\n' \
        "$(date -u +%Y-%m-%dT%H:%M:%S.%3NZ)" "$driver" "$compat" >&2
}

# Libraries keep their caches under HOME and TMPDIR, and name some of them after the user.
suit_any_user() {
    for folder in "${TMPDIR:-${TEMP:-}}" /tmp /dev/shm; do
        if [ -w "$folder" ]; then
            export TMPDIR="$folder"
            [ -w "${HOME:-}" ] || export HOME="$folder"
            break
        fi
    done
    id -un >/dev/null 2>&1 || export USER="${USER:-stoker}"
}

use_cuda_compat_if_needed
suit_any_user
if [ "${1:-}" = serve ]; then
    exec stoker "$@"
fi
exec "$@"
