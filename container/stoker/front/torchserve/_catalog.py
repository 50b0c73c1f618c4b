"""The names and versions that are registered. The store's registry runs their workers."""

import json
import secrets
import shutil
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import gevent
import msgspec
from msgspec import Struct, structs

from stoker._logs import LabelledLog, Log
from stoker.common import Failure, LogEvent, Settings, StartError, Status, encodable, shown_url
from stoker.front.models import Registry, as_load_failure, has_version
from stoker.front.torchserve._version import Version
from stoker.ipc.parent import Event
from stoker.machine import Machine, in_a_thread
from stoker.model import DownloadError, Model, Registration, prepare_model, refuse_outside_links
from stoker.pool import DRAINING, Health, HealthState, Pool
from stoker.torchserve import Order, Plan, Refusal, locate
from stoker_handler._for_server import find_script

_POLL_S = 0.05
_REGISTERING = Health(HealthState.STARTING, "The start-up models are being registered.")
_SERVING = Health(HealthState.SERVING, "Every model that has workers can serve.")


class _Saved(Struct):
    """For the next front. By then an archive may have been replaced, or its address expired."""

    registered: list[tuple[Order, Model, str]]  # With the name of each one's folder.
    missing: list[Order]


class Catalog:
    def __init__(
        self,
        plan: Plan,
        registry: Registry,
        settings_for: Callable[[Mapping[str, tuple[str, str]]], Settings],
        machine: Machine,
        log: Log,
    ) -> None:
        self.exit_status = registry.exit_status
        self._is_open = Event()  # Set once the start-up models are registered.
        self._plan, self._registry, self._settings_for = plan, registry, settings_for
        self._machine, self._log = machine, log
        self._versions: dict[str, list[Version]] = {}  # Each name's default is its first.
        self._missing: list[tuple[Order, str]] = []  # Start-up models, and why.
        self._archives, self._saved = plan.folder / "archives", plan.folder / "registered.json"
        gevent.spawn(self._register_at_startup)

    # What any route may ask.

    @property
    def health(self) -> Health:
        """Whether it is ready: `starting` until every start-up model is."""
        if not (health := self._registry.health).is_ok:
            return health
        defaults = (versions[0] for versions in self._versions.values())
        troubles = [
            Health(each.health.state, f"{each.model.name}: {each.health.reason}")
            for each in defaults
            if each.is_expected and each.order.workers and not each.health.is_ok
        ]
        troubles += [Health(HealthState.STARTING, reason) for _, reason in self._missing]
        usual = _SERVING if self._is_open.is_set() else _REGISTERING
        return min(troubles, key=lambda each: each.state != HealthState.DEAD, default=usual)

    def status(self) -> Status:
        return structs.replace(self._registry.status(), **self.health._asdict())

    def pools(self) -> Iterable[Pool]:
        return self._registry.pools()

    def names(self) -> list[str]:
        return sorted(self._versions)

    def health_of(self, name: str, version: str | None = None) -> Health:
        if name not in self._versions and not self._is_open.is_set():
            return _REGISTERING
        return self.version(name, version).health

    def find(self, name: str, version: str | None = None) -> Pool:
        found = self.version(name, version)
        if pool := found.pool:
            return pool
        if found.order.workers:
            raise Failure("unavailable", f'Model "{name}" cannot serve. {found.health.reason}')
        asked = f'"{name}" Version {version}"' if version else f'"{name}"'
        message = (
            f"Model {asked} has no worker to serve inference request. Please use scale workers "
            "API to add workers. If this is a sequence inference, please check if it is closed, "
            "or expired; or exceeds maxSequenceJobQueueSize"
        )
        raise Failure("unavailable", message)

    def find_or_load(self, name: str | None, version: str | None, deadline_at: float) -> Pool:
        """A call waits for a model that is on its way."""
        if name in self._versions and (pool := self.version(name, version).pool):
            return pool
        late = Failure("model_loading", "The model is still loading. Call it again.")
        with gevent.Timeout(max(0.0, deadline_at - time.monotonic()), late):
            self.await_startup(name, version)
            name = name or self._only_name()
            while self.version(name, version).health.state is HealthState.STARTING:
                gevent.sleep(_POLL_S)
        return self.find(name, version)

    def await_startup(self, name: str | None = None, version: str | None = None) -> None:
        """Until the start-up models are registered, or the one that is named. Defaults go first."""
        while not self._is_open.is_set():
            if any(version in (None, v.model.version) for v in self._versions.get(name or "", ())):
                return
            if self._registry.health is DRAINING:
                raise Failure("unavailable", DRAINING.reason)
            gevent.sleep(_POLL_S)

    def note_out_of_memory(self, pool: Pool, failure: Failure) -> None:
        """What has been registered is never evicted."""

    def stop(self, drain_s: float) -> None:
        self._registry.stop(drain_s)

    # What the management API may ask.

    def versions(self, name: str) -> list[Version]:
        if name not in self._versions:
            message = f"Model not found: {name[:200]}"
            raise Refusal("not_found", message, kind="ModelNotFoundException")
        return self._versions[name]

    def version(self, name: str, version: str | None) -> Version:
        versions = self.versions(name)
        exact = [each for each in versions if each.model.version == version]
        near = [each for each in versions if has_version(each.model, version) and version != "all"]
        if found := exact or near:
            return found[0]
        message = f"Model version: {str(version)[:200]} does not exist for model: {name}"
        raise Refusal("not_found", message, kind="ModelVersionNotFoundException")

    def register(self, order: Order) -> Version:
        """Its workers are then on their way."""
        folder = self._archives / secrets.token_hex(8)
        try:
            model = self._prepare(order, folder)
            order.workers = self._workers_for(order, model)
            if any(
                each.model.version == model.version for each in self._versions.get(model.name, ())
            ):
                message = (
                    f"Model version {model.version} is already registered for model {model.name}"
                )
                raise Refusal("already_loaded", message, kind="ConflictStatusException")
        except Exception as error:  # One model's files must never end the front.
            in_a_thread(shutil.rmtree, folder, True)
            raise _as_refusal(error) from None
        self._missing = [
            (other, reason)
            for other, reason in self._missing
            if other.name != model.name and other.url != order.url
        ]
        return self._add(order, model, folder)

    def scale(self, version: Version, workers: int, most: int | None) -> gevent.Greenlet:
        change, version.order.max_workers = version.scale(workers), most
        self._save()
        return change

    def set_default(self, version: Version) -> None:
        self.versions(version.model.name).sort(key=lambda each: each is not version)
        self._save()

    def unregister(self, version: Version) -> None:
        """Returns once its memory is free. Calls that it has accepted are answered first."""
        versions = self._versions.get(name := version.model.name, [])
        if version not in versions:
            return
        versions.remove(version)
        if not versions:
            del self._versions[name]
        self.scale(version, 0, 0).join()
        in_a_thread(shutil.rmtree, version.folder, True)

    def _add(self, order: Order, model: Model, folder: Path) -> Version:
        log = LabelledLog(self._log, model=model.name, model_version=model.version)
        settings = self._settings_of(model)
        version = Version(order, model, settings, folder, self._registry, log, self._note_change)
        versions = self._versions.setdefault(model.name, [])
        versions.insert(0 if order.is_default else len(versions), version)
        self.scale(version, order.workers or 0, order.max_workers)
        return version

    def _register_at_startup(self) -> None:
        saved = _Saved([], self._plan.orders)
        if self._saved.exists():
            saved = msgspec.convert(json.loads(self._saved.read_bytes()), _Saved)
        unowned = set(self._archives.glob("*"))  # The last front may have died while it made one.
        for order, model, folder in saved.registered:
            unowned.discard(self._add(order, model, self._archives / folder).folder)
        for path in unowned:
            in_a_thread(shutil.rmtree, path, True)
        for order in sorted(saved.missing, key=lambda order: not order.is_default):
            try:
                self.register(order)
            except Failure as failure:
                message = f"{shown_url(order.url)} is not registered. {failure.message}"
                self._log.emit(LogEvent.START_FAILED, message=message)
                if not (order.is_optional or failure.code == "already_loaded"):
                    self._missing.append((order, encodable(message)))
        self._is_open.set()
        self._note_change()

    def _prepare(self, order: Order, folder: Path) -> Model:
        plan, source = self._plan, order.url
        if source != plan.trusted_url:
            source = locate(source, plan.store, plan.allowed_urls)
        if plan.store in Path(source).parents:
            in_a_thread(refuse_outside_links, plan.store, Path(source), plan.allowed_urls)
        folder.mkdir(parents=True)
        asked = Registration(
            plan.properties, order.name, order.handler, order.settings, plan.allowed_urls
        )
        log = LabelledLog(self._log, model=order.name) if order.name else self._log
        model = prepare_model(source, folder, log, self._settings_for({}), in_a_thread, asked)
        if order.is_optional and not (model.is_torchserve or find_script(Path(model.folder))):
            raise StartError("It has no manifest and no script.")
        if not model.name.isprintable() or "/" in model.name + model.version:
            raise StartError("A model's name and version must each fit in a part of a URL's path.")
        return model

    def _settings_of(self, model: Model) -> Settings:
        return self._settings_for({**self._plan.settings, **model.settings})

    def _workers_for(self, order: Order, model: Model) -> int:
        """As in TorchServe, an archive's minWorkers beats a caller's initial_workers."""
        settings = self._settings_of(model)
        has_own = "minWorkers" in model.settings.get("workers", ("", ""))[1]
        if order.workers is not None and not (has_own and self._is_open.is_set()):
            return order.workers
        if settings.workers or not order.is_at_startup:
            return settings.workers or 0
        gpus = [] if settings.device == "cpu" else self._machine.usable_gpus()
        per_worker = settings.gpus_per_worker or len(gpus)
        return max(1, len(gpus) // per_worker) if gpus else self._machine.cgroup.cores()

    def _only_name(self) -> str:
        names = [name for name, each in self._versions.items() if each[0].order.is_at_startup]
        if len(names := names or self.names()) != 1:
            raise Failure("bad_input", "Parameter model_name is required.")
        return names[0]

    def _note_change(self) -> None:
        self._save()
        wanted = [v for versions in self._versions.values() for v in versions if v.order.workers]
        is_hopeless = (wanted or self._missing) and all(each.failure for each in wanted)
        can_be_mended = self._plan.properties.is_on("enable_model_api")
        is_stopping = self._registry.health is DRAINING
        if is_hopeless and self._is_open.is_set() and not (can_be_mended or is_stopping):
            self.exit_status.set(1)

    def _save(self) -> None:
        if self._is_open.is_set():
            registered = [
                (structs.replace(each.order, is_default=False), each.model, each.folder.name)
                for versions in self._versions.values()
                for each in versions  # Their order says which is the default.
            ]
            saved = _Saved(registered, [order for order, _ in self._missing])
            with suppress(OSError):  # A full disk.
                draft = self._saved.with_suffix(".draft")
                draft.write_text(json.dumps(msgspec.to_builtins(saved)))  # A path may be no UTF-8.
                draft.replace(self._saved)


def _as_refusal(error: Exception) -> Failure:
    failure = as_load_failure(error)
    if failure.code != "load_failed" or not isinstance(error, StartError):
        return failure
    kind = "DownloadArchive" if isinstance(error, DownloadError) else "InvalidModel"
    return Refusal("bad_input", failure.message, kind=f"{kind}Exception")
