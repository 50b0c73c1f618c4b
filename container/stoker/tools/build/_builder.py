"""Laying out a build's files, and handing them to build_and_push.sh, which drives the engine."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import stoker
import stoker_aws
import stoker_handler
from stoker._logs import Log
from stoker.common import StartError
from stoker.model import HOSTS_MODEL_DIR, Contents, files_needed_by, read_contents
from stoker.tools.build._recipe import Recipe
from stoker_handler._for_server import IGNORE_FILE, CannotPack, Selection

# Links to the project's own files, which a wheel holds as copies.
_SOURCES = Path(__file__).parent / "sources"
_PACKAGES = {"container": stoker, "handler": stoker_handler, "infra": stoker_aws}
_REPOSITORY = "stoker"
_LIST_SUFFIXES = (".txt", ".in", ".pip")


class BuildFailed(Exception):
    """The text names the cause."""


@dataclass(frozen=True)
class Builder:
    say: Callable[[str], None]
    base: str | None = None  # By default Stoker's own, which is built first.
    is_for_cpu: bool = False
    has_huggingface: bool = False
    apt_packages: tuple[str, ...] = ()
    hub_models: tuple[str, ...] = ()
    has_weights: bool = False
    engine: str | None = None
    engine_options: Sequence[str] = ()
    environ: Mapping[str, str] = field(default_factory=dict)

    def dockerfile(self, model: str | None) -> str:
        with tempfile.TemporaryDirectory(prefix="stoker-") as scratch:
            return self._plan(model, Path(scratch))[0].dockerfile()

    def build(
        self, model: str | None, repository: str, tag: str, push_options: Sequence[str] | None
    ) -> str:
        """The image's address, which is a local name if there are no `push_options`."""
        with tempfile.TemporaryDirectory(prefix="stoker-") as folder:
            scratch = Path(folder)
            recipe, contents = self._plan(model, scratch)
            target = [f"--tag={tag}", *(["--no-push"] if push_options is None else push_options)]
            self._run_script("--check", *target, repository)
            (context := scratch / "context").mkdir()
            (context / "Dockerfile").write_text(recipe.dockerfile())
            if model and contents:
                _lay_out_model(context, Path(model), contents, self.has_weights).report(self.say)
            own = f"--context={context}"
            if not self.base:
                kind = ["--cpu"] * self.is_for_cpu + ["--huggingface"] * self.has_huggingface
                base = f"--context={_lay_out_base(scratch / 'base')}"
                self._run_script(base, "--no-push", *kind, _REPOSITORY)
            return self._run_script(own, *target, repository, secrets=self._secrets(scratch))

    def _plan(self, model: str | None, scratch: Path) -> tuple[Recipe, Contents | None]:
        tag = ("cpu" if self.is_for_cpu else "gpu") + "-huggingface" * self.has_huggingface
        base = self.base or f"{_REPOSITORY}:{tag}"
        try:
            recipe = Recipe(base, self.apt_packages, self.hub_models, self.has_weights)
            if model is None:
                return recipe, None
            contents = read_contents(Path(model), scratch, log := Log("text", fd=2))
            log.flush()
            if path := contents.requirements:
                needed = files_needed_by(path, contents.folder, Selection(contents.folder))
                lists = (each for each in needed if each == path or each.suffix in _LIST_SUFFIXES)
                recipe = replace(
                    recipe,
                    requirements=os.path.relpath(path, contents.folder),
                    names_hosts_model_dir=any(map(_names_hosts_model_dir, lists)),
                )
        except (ValueError, StartError, CannotPack, OSError) as error:
            raise BuildFailed(str(error)) from None
        return replace(recipe, has_script=contents.has_script), contents

    def _secrets(self, scratch: Path) -> list[str]:
        """A secret reaches the step that needs it, and no layer."""
        if not (self.hub_models and (token := os.environ.get("HF_TOKEN"))):
            return []
        (scratch / "token").write_text(token)
        return [f"--secret=id=HF_TOKEN,src={scratch / 'token'}"]

    def _run_script(self, *arguments: str, secrets: Sequence[str] = ()) -> str:
        engine = [f"--engine={self.engine}"] if self.engine else []
        command = ["bash", str(_SOURCES / "build_and_push.sh"), *engine, *arguments]
        done = subprocess.run(
            [*command, "--", *secrets, *self.engine_options],
            env={**os.environ, **self.environ, "BUILD_COMMAND_NAME": "stoker build"},
            stdout=subprocess.PIPE,
            text=True,
        )
        if done.returncode:
            raise BuildFailed("No image was made. The build's output above says why.")
        return done.stdout.strip()


def _lay_out_base(context: Path) -> Path:
    """As the checkout has it, from wherever Stoker is installed."""
    _copy(Selection(_SOURCES).files(), _SOURCES, context)
    for root, package in _PACKAGES.items():
        folder = Path(package.__path__[0])
        files = (each for each in Selection(folder).files() if _SOURCES not in each.parents)
        _copy(files, folder, context / root / folder.name)
    return context


def _lay_out_model(context: Path, source: Path, contents: Contents, has_weights: bool) -> Selection:
    folder, top = contents.folder, source.resolve()
    try:
        # The model may lie in a folder of its own, within the one that was given.
        is_above = folder.is_relative_to(top) and (top / IGNORE_FILE).is_file()
        selection = Selection(top if is_above else folder)
        if contents.requirements:
            needed = files_needed_by(contents.requirements, folder, selection)
            if outside := [each for each in needed if folder not in each.parents]:
                raise CannotPack(
                    f"The requirements name {outside[0]}, which is outside the model. Move it "
                    "into the model's folder."
                )
            selection.require(needed)
            needed += filter(Path.is_file, [folder / IGNORE_FILE])
            _copy(needed, folder, context / "requirements")
        if has_weights:
            files = (file for file in selection.files() if file.is_relative_to(folder))
            _copy(files, folder, context / "model")
    except (CannotPack, OSError) as error:
        raise BuildFailed(str(error)) from None
    return selection


def _names_hosts_model_dir(file: Path) -> bool:
    return HOSTS_MODEL_DIR.encode() in file.read_bytes().replace(b"\0", b"")  # UTF-16 too.


def _copy(files: Iterable[Path], source: Path, target: Path) -> None:
    """Readable by all, whatever the umask, because the container's user may be anybody."""
    try:
        for file in files:
            copy = target / file.relative_to(source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
            copy.chmod(0o755 if file.stat().st_mode & 0o100 else 0o644)
        for folder, _, _ in os.walk(target):
            Path(folder).chmod(0o755)
    except OSError as error:
        raise BuildFailed(f"Cannot copy the files to build from (see TMPDIR): {error}") from None
