"""A PATH that has stand-ins for docker and the AWS CLI, and no real engine."""

import shutil
import subprocess
import sys

from tests.harness import ROOT, clean_environ

DOCKER_V2 = "application/vnd.docker.distribution.manifest.v2+json"
DIGEST = f"sha256:{1:064}"
# It notes each call, and fails the one that FAIL_AT names.
DOCKER_STAND_IN = """#!/bin/bash
echo "$*" >> "${0%/*}/calls"
[[ -n $FAIL_AT && $* == "$FAIL_AT"* ]] && exit 1
[[ $1 == context ]] && echo desktop-linux
[[ $2 == build ]] && echo "builder $BUILDX_BUILDER" >> "${0%/*}/calls"
[[ $1 == login ]] && cat > "${0%/*}/password"
[[ $2 == imagetools ]] &&
    printf 'Name: x\\nMediaType: %s\\nDigest:    sha256:%064d\\n' "$MEDIA_TYPE" 1
[[ $2 == build && -n $KEEP_CONTEXT ]] && cp -r "${@: -1}" "$KEEP_CONTEXT"
exit 0
"""


class Script:
    """build_and_push.sh, with nothing on its PATH but what a test puts there."""

    def __init__(self, folder):
        self.folder = folder
        for tool in ("awk", "bash", "cat", "cp", "dirname"):
            (folder / tool).symlink_to(shutil.which(tool))
        # A real engine would pull from, and log in to, real registries.
        look = ["/usr/bin/env", "bash", "-c", "command -v docker podman aws"]
        assert not subprocess.run(look, env={"PATH": str(folder)}, capture_output=True).stdout

    def add(self, name, text):
        (self.folder / name).write_text(text)
        (self.folder / name).chmod(0o755)

    def add_aws(self):
        self.add("aws", f'#!/bin/sh\nexec "{sys.executable}" -m awscli "$@"')

    def run(self, *arguments, program=(ROOT / "build_and_push.sh",), **environ):
        own = {"PATH": str(self.folder), "HOME": str(self.folder), "MEDIA_TYPE": DOCKER_V2}
        environ = clean_environ(**own | environ)
        command = [*program, *arguments]
        return subprocess.run(command, env=environ, capture_output=True, text=True)

    def refusal(self, *arguments, **environ):
        done = self.run(*arguments, **environ)
        assert done.returncode and not done.stdout
        return done.stderr

    def calls(self, start):
        lines = (self.folder / "calls").read_text().splitlines()
        return [line for line in lines if line.startswith(start)]
