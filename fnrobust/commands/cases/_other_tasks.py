"""Opening images whose labels are no classes, as a multi-label model's or a regression's are."""

from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import torch

from ... import data
from ...data.labels import as_array
from ...errors import InputError
from ...goals import Goal
from ...opening import ModelSource, OpenedModel, open_model
from ...report import results
from ._inputs import Inputs, as_they_come, preprocess_for
from .choices import DataChoice
from .images import Split


def open_with_own_labels(
    source: ModelSource, choice: DataChoice, goal: Goal, device: torch.device
) -> tuple[OpenedModel, Inputs]:
    """The images are prepared as the model expects, and the labels reach the goal as they are."""
    if choice.files or choice.split:
        raise InputError(f"--files and --split cannot be combined with the goal {goal.name}.")
    name, images, labels = _arrays_of(choice.data, goal)
    if labels.dtype.kind not in "iubf" or labels.shape[:1] != (len(images),):
        raise InputError(
            f"The labels of {name} must be numbers, with a row for each of its {len(images)} "
            f"images, but are {labels.dtype} of shape {labels.shape}."
        )
    images, labels = images[: choice.limit], labels[: choice.limit]
    unlabelled = data.arrays(images, np.zeros(len(images), int), name=name, read=choice.read)
    usual = as_they_come(Split(unlabelled, None), source.size)
    model = open_model(source, usual, device=device, resize=choice.preprocess)
    preprocess, warnings = preprocess_for(model.preprocess or usual, unlabelled, choice)
    return model, Inputs(
        x=data.LazyImages(unlabelled, preprocess),
        y=torch.tensor(labels),
        classes=None,
        data=results.Data(name=name, split="all"),
        preprocessing=results.Preprocessing(description=str(preprocess), **asdict(preprocess)),
        warnings=warnings,
    )


def _arrays_of(given: Any, goal: Goal) -> tuple[str, Any, np.ndarray]:
    """The data's name, its images and its labels."""
    if isinstance(given, (tuple, list)) and len(given) == 2 and hasattr(given[0], "shape"):
        return results.IN_MEMORY, given[0], as_array(given[1])
    if not isinstance(given, (str, PathLike)) or Path(given).suffix.lower() != ".npz":
        raise InputError(
            f"With the goal {goal.name}, the data must be a pair of tensors or arrays, or an .npz "
            "file with the arrays 'images' and 'labels'."
        )
    try:
        with np.load(Path(given).expanduser(), allow_pickle=False) as file:
            return str(given), file["images"], file["labels"]
    except (OSError, ValueError, KeyError, EOFError, BadZipFile) as error:
        raise InputError(f"Cannot read 'images' and 'labels' from {given}: {error}") from error
