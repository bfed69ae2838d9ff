"""What a caller asks of a run, from Python or from the command line. Needs no TensorFlow."""

from __future__ import annotations

import dataclasses
import os
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from lingo.core import text_files
from lingo.core.params import Count, Positive, Range, hints
from lingo.core.params.settings import Setting
from lingo.core.runtime.run_folder import Choice, RunFolder
from lingo.errors import Suggest, UserError

Seed = Annotated[int, Range(at_least=0, below=2**31 - 1)]
"""TensorFlow takes seeds modulo 2³¹ - 1, so larger ones would repeat smaller ones."""
DeviceCount = Annotated[int, Range(at_least=0, at_most=4096)]
"""A number of devices or processes. It has a limit, as a huge one takes minutes to refuse."""
PositiveDeviceCount = Annotated[int, Range(at_least=1, at_most=4096)]


@dataclasses.dataclass
class ConfigFile:
    """What a `--config` file says. Its overrides stay apart, to be laid under all others."""

    flags: dict[str, Any] = dataclasses.field(default_factory=dict)
    """Values by flag. Once the command line is read, only those that it did not replace."""
    origins: dict[str, str] = dataclasses.field(default_factory=dict)
    """The file and line that set each flag."""
    override_files: list[str] = dataclasses.field(default_factory=list)
    overrides: list[Setting] = dataclasses.field(default_factory=list)

    def Name(self, flag: str) -> str:
        """Returns a flag's name for a message, with its file and line if the file set it."""
        return f"{self.origins[flag]}: {flag}" if flag in self.flags else f"--{flag}"


@dataclasses.dataclass(frozen=True)
class RunConfig:
    """The flags of the command line under their own names, and what only Python can give."""

    # The experiment.
    model: Any = None
    """A registered name, a `ModelParams` class, or a task's params. None is the folder's."""
    model_imports: Sequence[str] = ()
    model_params_override: Sequence[str] = ()
    model_params_file_override: Sequence[str] = ()
    overrides: Mapping[str, Any] | Sequence[Setting] = ()
    """Values by key, which apply after the two above."""
    pretrained: str | Path | None = None
    """A model's name on the hub, or its folder."""
    max_steps: int | str | None = None
    precision: Literal["float32", "bfloat16", "float16"] | None = None
    seed: Seed | None = None
    config_file: ConfigFile = dataclasses.field(default_factory=ConfigFile)

    # Its data and its folder.
    logdir: Path | None = None
    data_dir: Path | None = None
    train_data: Any = None
    """Arrays or a `tf.data.Dataset`, for a model that has no data sets of its own."""
    dev_data: Any = None
    test_data: Any = None
    encoding: str | None = None
    download: bool = False
    init_from: Path | None = None
    reset_trainer: bool = False

    # What to do.
    mode: str = "sync"
    job: str | None = None
    checkpoint: Choice | None = None
    """The checkpoint to score and serve. None means the best."""
    pause_at: Count | None = None
    """Stops at this step, with the schedule of the whole of `max_steps`."""
    logtostderr: bool = False

    # Where to do it.
    run_locally: Literal["cpu", "gpu", "tpu"] | None = None
    nondeterministic: bool = False
    """On a GPU, takes the fastest kernels, with which a run cannot be repeated exactly."""
    tpu: str | None = None
    worker_gpus: DeviceCount | None = None
    cpu_devices: PositiveDeviceCount | None = None
    worker_split_size: PositiveDeviceCount | None = None
    cluster_spec: str | None = None
    task: DeviceCount | None = None
    worker_replicas: PositiveDeviceCount | None = None
    ps_replicas: DeviceCount | None = None
    tf_data_service_address: str | None = None
    peer_timeout: Positive | None = None

    @classmethod
    def FromKeywords(cls, keywords: Mapping[str, Any]) -> RunConfig:
        """Builds a config from checked keywords. None is ignored, and a string may be a list."""
        declared = typing.get_type_hints(cls, include_extras=True)
        fields = {}
        for name, value in keywords.items():
            if name not in declared:
                raise UserError(f"There is no keyword {name}.{Suggest(name, declared)}")
            if value is not None:
                fields[name] = _Checked(name, value, declared[name])
        return cls(**fields)

    def Replace(self, **changes: Any) -> RunConfig:
        return dataclasses.replace(self, **changes)

    @property
    def folder(self) -> RunFolder:
        """The run's folder: `logdir`, or else `runs/<model>` in the working directory."""
        if self.logdir:
            return RunFolder(self.logdir)
        if self.model is None:
            raise UserError(
                "Name a model, as in --model=image.mnist.LeNet5, or a run with --logdir. "
                "--mode=list shows the models, and --help the flags."
            )
        named = getattr(self.model, "cls", self.model)
        return RunFolder(Path.cwd() / "runs" / Path(getattr(named, "__name__", named)).name)

    @property
    def pretrained_source(self) -> str | None:
        """`pretrained` as a run records it: a name, or a folder's absolute path."""
        if self.pretrained is None:
            return None
        if not self.pretrained:
            raise UserError("--pretrained is empty. Give a model's name on the hub, or its folder.")
        is_folder = Path(self.pretrained).expanduser().is_dir()
        return str(LocalPath(self.pretrained) if is_folder else self.pretrained)

    @property
    def data(self) -> dict[str, Any]:
        """The sets that were given in memory, by name."""
        given = {"Train": self.train_data, "Dev": self.dev_data, "Test": self.test_data}
        return {name: data for name, data in given.items() if data is not None}


def LocalPath(path: str | os.PathLike[str]) -> Path:
    """Returns an absolute local path, expanding the `~` that a shell leaves after `=`."""
    text = os.fspath(path)
    if not text:
        raise UserError("expected a path, but it is empty")
    if "://" in text:  # Or gs://bucket would quietly become a local folder named `gs:`.
        raise UserError(f"expected a local path, not {text!r}. Mount it first.")
    return Path(os.path.normpath(Path(text).expanduser().absolute()))


def _Checked(name: str, value: Any, hint: Any) -> Any:
    """Returns a config field's value converted to the type `hint`, or raises UserError."""
    is_text = isinstance(value, (str, os.PathLike))
    try:
        if is_text and hint == Path | None:
            return LocalPath(value)
        if is_text and name == "encoding":
            return text_files.CodecName(value)
        return hints.Check([value] if is_text and hint == Sequence[str] else value, hint)
    except UserError as error:
        raise UserError(f"{name}: {error}") from None
    except hints.TypeMismatch:
        if name == "data_dir":
            raise UserError(
                f"data_dir must be the path of a file or folder, not a {type(value).__name__}. "
                "Save your data first, as with a DataFrame's to_csv."
            ) from None
        raise UserError(f"{name} must be {hints.Describe(hint)}, not {value!r:.80}.") from None
