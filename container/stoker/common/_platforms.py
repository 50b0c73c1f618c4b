"""What platforms other than SageMaker ask of a container, as their own variables tell."""

import re
from collections.abc import Mapping

BUILT_DIR_VARIABLE = "BUILT_BY_STOKER"  # Where `stoker build` put a model's things in its image.
# What SageMaker is reported to give an inference component in place of an empty value.
EMPTY_PLACEHOLDER = "__MAEVE_EMPTY_STRING_PLACEHOLDER__"
# Cloud Run kills a container 10 s after SIGTERM, and the workers need some of that to exit.
_CLOUD_RUN_DRAIN_S = "5"
_RUNPOD_PORT = "80"  # Where its load balancer calls, unless the user sets PORT.


def settings_from_platform(environ: Mapping[str, str]) -> dict[str, tuple[str | None, str]]:
    """Each setting's text and source. Elsewhere, a variable called PORT could be anybody's."""
    is_on_cloud_run, settings = bool(environ.get("K_SERVICE")), {}
    if is_on_cloud_run or is_on_runpod(environ):
        settings["port"] = environ.get("PORT"), "PORT"
    if environ.get("RUNPOD_ENDPOINT_ID") and not environ.get("PORT"):
        settings["port"] = _RUNPOD_PORT, "RUNPOD_ENDPOINT_ID"
    if is_on_cloud_run:
        settings["drain_s"] = _CLOUD_RUN_DRAIN_S, "K_SERVICE"
    return settings


def without_service_links(environ: Mapping[str, str]) -> dict[str, str]:
    """Kubernetes sets NAME_PORT=tcp://... and more for each Service, which may be called stoker."""
    link = re.compile(r".+_(SERVICE_HOST|SERVICE_PORT(_.+)?|PORT_\d+_(TCP|UDP|SCTP)(_.+)?)")
    return {
        name: text
        for name, text in environ.items()
        if not (link.fullmatch(name) or re.match("(tcp|udp|sctp)://", text))
    }


def is_on_runpod(environ: Mapping[str, str]) -> bool:
    return any(map(environ.get, ("RUNPOD_POD_ID", "RUNPOD_ENDPOINT_ID")))


def health_paths(environ: Mapping[str, str]) -> set[str]:
    """Every path that answers as /ping does."""
    names = ["AIP_HEALTH_ROUTE", *(["HEALTH_CHECK_PATH"] if is_on_runpod(environ) else [])]
    usual = ["/ping", "/health", "/"]  # Hugging Face's probes ask for the root.
    return {*usual, *(_path(environ[name]) for name in names if environ.get(name))}


def vertex_predict_path(environ: Mapping[str, str]) -> str | None:
    return _path(route) if (route := environ.get("AIP_PREDICT_ROUTE")) else None


def _path(route: str) -> str:
    return "/" + route.strip().strip("/")
