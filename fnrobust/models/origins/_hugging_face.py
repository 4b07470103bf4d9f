"""`hf:` models: what their files say of them. `_transformers.py` builds the networks."""

import json
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from ...errors import InputError
from ...files import scratch_folder, short_digest, write_text
from ..spec import ModelSpec
from ..weights.hub import CONFIG, Repository
from . import _transformers
from ._base import ModelDefaults, Origin
from ._processors import measure_processor

_PROCESSORS = (_transformers.PROCESSOR, "processor_config.json")
_MOST_LABELS = 100_000
_USUAL_SIDE = 224


@dataclass(frozen=True)
class HuggingFace(Origin):
    """An image classifier or encoder of the transformers library.

    Attributes:
        files: A checkpoint's copy of the files that describe the model, by name. They are read in
            place of the repository's, which may be gone.
    """

    repository: Repository
    files: dict[str, str] | None = field(default=None, compare=False, repr=False)

    always_pretrained = True

    @classmethod
    def at(cls, repository: Repository) -> "HuggingFace":
        return cls(str(repository), repository)

    @property
    def short_name(self) -> str:
        return self.repository.short_name

    def is_named_by(self, name: str) -> bool:
        """Whether a name as a user types it means this pinned model, even if that is gone."""
        repository = Repository.parse(name) or Repository(name)
        folder = Path(repository.place).expanduser().resolve()
        return self.name in (name, str(Repository(str(folder))))

    def pinned(self) -> "HuggingFace":
        return HuggingFace.at(self.repository.pinned())

    def hub_weights(self) -> str:
        return self.name

    def build(self, spec: ModelSpec, *, pretrained: bool) -> _transformers.Network:
        return _transformers.build(self.repository, spec, pretrained=pretrained)

    def described_in(self, spec: ModelSpec) -> ModelSpec:
        description = self._description()
        paths = [description.file(CONFIG)]
        with suppress(InputError):
            paths.append(description.first_file(*_PROCESSORS))
        return replace(
            spec,
            config=spec.config or _transformers.config_of(description),
            files={path.name: path.read_text("utf-8-sig") for path in paths},
        )

    def labels(self) -> tuple[str, ...]:
        """The name of each of a classifier's outputs. An encoder has none."""
        config = self._description().config()
        if not _transformers.is_classifier(config.get("architectures")):
            return ()
        labels = config.get("id2label")
        if not labels:
            count = config.get("num_labels", 2)  # The library's default is not saved.
            if not isinstance(count, int) or count not in range(_MOST_LABELS + 1):
                raise InputError(f"num_labels in {CONFIG} of {self.name} is {count!r}.")
            return tuple(f"LABEL_{i}" for i in range(count))
        if not isinstance(labels, dict) or labels.keys() != {str(i) for i in range(len(labels))}:
            raise InputError(f"The labels in {CONFIG} of {self.name} are not numbered from 0.")
        return tuple(str(labels[str(i)]) for i in range(len(labels)))

    def defaults(self) -> ModelDefaults:
        """What the image processor does, or what the configuration says if there is none."""
        description = self._description()
        config = _transformers.config_of(description)
        vision = config.get("vision_config") or config
        side = vision["image_size"] if isinstance(vision.get("image_size"), int) else _USUAL_SIDE
        from_config = ModelDefaults(
            classes=len(self.labels()),
            channels=1 if vision.get("num_channels") == 1 else 3,
            size=(side, side),
            crop_ratio=1.0,
            interpolation="bilinear",
            mean=None,
            std=None,
        )
        try:
            folder = description.first_file(*_PROCESSORS).parent
        except InputError:
            if description.folder is None:  # The connection may be at fault.
                raise
            return from_config._replace(knows_normalization=False)
        with _transformers.quietly():
            try:
                return measure_processor(_transformers.load_processor(folder), from_config)
            except Exception as error:
                message = f"Cannot use the image processor of {self.name}: {error}"
                raise InputError(message) from error

    def _description(self) -> Repository:
        """Where the describing files are. transformers reads a processor only from a folder."""
        if not self.files:
            return self.repository
        digest = short_digest(json.dumps(self.files).encode(), 16)
        folder = scratch_folder("models") / digest
        folder.mkdir(exist_ok=True)
        for name in self.files.keys() & {CONFIG, *_PROCESSORS}:  # A checkpoint may hold any name.
            if not (folder / name).is_file():
                write_text(folder / name, self.files[name])
        return Repository(str(folder))
