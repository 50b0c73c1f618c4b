"""What goes into a model's image, and the Dockerfile that says so. No I/O."""

import json
import re
from dataclasses import dataclass

from stoker.common import BUILT_DIR_VARIABLE
from stoker.model import HOSTS_MODEL_DIR

_BUILT = "/opt/stoker/built"
# Each of these ends up in a Dockerfile, where other characters would have a meaning.
_PATTERNS = {
    "--base": r"\w[\w.:/@-]*",
    "--apt": r"[a-z0-9][a-z0-9+.-]+(:\w+)?(=[\w.+:~-]+)?",
    "--hub-model": r"\w[\w.-]*(/[\w.-]+)?",
}


@dataclass(frozen=True)
class Recipe:
    """Its context holds `requirements/`, and `model/` if it has the weights."""

    base: str
    apt_packages: tuple[str, ...] = ()
    hub_models: tuple[str, ...] = ()
    has_weights: bool = False
    requirements: str | None = None  # The file's path in `requirements/`.
    names_hosts_model_dir: bool = False  # The requirements do, so pip must find the files there.
    has_script: bool = False

    def __post_init__(self) -> None:
        given = ([self.base], self.apt_packages, self.hub_models)
        for (flag, pattern), texts in zip(_PATTERNS.items(), given, strict=True):
            for text in texts:
                if not re.fullmatch(pattern, text, re.ASCII):
                    raise ValueError(f"{text!r} is not a name that {flag} can take.")

    def dockerfile(self) -> str:
        """Layers run from the rarest change to the commonest."""
        lines = [f"FROM {self.base}", f"ENV {BUILT_DIR_VARIABLE}={_BUILT}"]
        if self.apt_packages:
            lines.append(
                "RUN apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install --yes "
                f"--no-install-recommends {' '.join(self.apt_packages)} "
                "&& rm -rf /var/lib/apt/lists/*"
            )
        if self.requirements:
            path = f"{_BUILT}/requirements/{self.requirements}"
            install = ["python", "-m", "stoker.model._install", path]
            mount = f"--mount=type=bind,source=requirements,target={HOSTS_MODEL_DIR},rw "
            lines += [
                f"COPY requirements {_BUILT}/requirements",
                f"RUN {mount * self.names_hosts_model_dir}{json.dumps(install)}",
            ]
        if self.hub_models:
            python = f"{_BUILT}/environment/bin/python" if self.requirements else "python"
            fetches = (f"{python} -m stoker.model._fetch hub {each}" for each in self.hub_models)
            lines += [
                f"ENV HF_HUB_CACHE={_BUILT}/hub",
                "RUN --mount=type=secret,id=HF_TOKEN export HF_TOKEN_PATH=/run/secrets/HF_TOKEN "
                f"&& {' && '.join(fetches)} && chmod -R a+rX {_BUILT}/hub",
                "ENV HF_HUB_OFFLINE=1",
            ]
            if not self.has_script:
                lines.append(f"ENV HF_MODEL_ID={self.hub_models[0]}")
        if self.has_weights:
            lines.append(f"COPY model {_BUILT}/model")
        return "\n".join(lines) + "\n"
