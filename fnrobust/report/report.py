"""The report of one evaluation, which prints, saves and displays itself."""

import copy
import json
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from ..errors import InputError, choose, reading
from ..files import atomic, check_writable, write_bytes, write_text, writing
from ..words import counted
from . import document as fields
from ._curves import curves_of, grid_for, panels_of
from .charts import as_figure
from .document import FORMAT_VERSION, Document, describe, read_json, threat_name, with_interval
from .images import AttackedImages
from .page import page
from .text import Line, Printed, columns

_IMAGES_FORMAT = 1
_MOST_CLASSES = 20


class Report(Printed):
    """What `fnrobust.evaluate` found. Every field of the JSON report is an attribute.

    `print(report)` gives what the command prints, and a notebook shows the HTML page.

    Attributes:
        n: The number of images.
        clean_correct: How many the model classifies correctly.
        robust_correct: How many of those withstood every attack.
        clean_accuracy: The first count as a fraction.
        robust_accuracy: The second count as a fraction.
        warnings: Every reason that was found to doubt the figures.
    """

    n: int
    clean_correct: int
    robust_correct: int
    clean_accuracy: float
    robust_accuracy: float
    warnings: list[str]

    def __init__(
        self,
        document: Document,
        *,
        images: AttackedImages | None = None,
        pictures: Sequence[Mapping[str, Any]] = (),
        history: Sequence[Mapping[str, Any]] = (),
    ) -> None:
        self._document, self._images = document, images
        self._pictures, self._history = pictures, history

    @classmethod
    def load(cls, path: str | PathLike[str]) -> "Report":
        """Read a JSON report. It has the figures and the predictions, but not the images."""
        with reading(path, "a report of fnrobust evaluate"):
            report = cls(read_json(Path(path).expanduser(), FORMAT_VERSION))
            examples = report.examples
            lengths = {len(examples[k]) for k in ("labels", "clean_predictions", "predictions")}
            if lengths != {report.n} or not report.n:
                raise ValueError("its examples are not as many as it says")
            with_interval(report._document, "robust")
            str(report)  # This reads every other field.
        return report

    @cached_property
    def x_adv(self) -> Tensor:
        """A float32 row for every image: the adversarial image, or else the clean one.

        After a search for minimum radii alone, it is the image of each minimum radius.
        The tensor is put together on the CPU when it is first asked for.

        Raises:
            InputError: If the clean images were too large to copy, and have changed since.
        """
        return self._kept().whole()

    def save(self, path: str | PathLike[str]) -> None:
        """Write the figures to .json, the page to .html, or the attacked images to .npz.

        The curve of accuracy by radius goes to .pdf or .svg.
        """
        path = Path(path).expanduser()
        write = choose("kind of report", path.suffix, WRITERS)
        check_writable(path)
        with writing(path):
            write(self, path)

    def to_dict(self) -> dict[str, Any]:
        """The JSON report as plain values."""
        return copy.deepcopy(self._document)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._document:
            raise AttributeError(f"A report has no {name!r}.")
        return self._document[name]

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._document]

    def __getstate__(self) -> dict[str, Any]:
        """Images that are read on demand cannot travel, so the finished rows do."""
        return {**vars(self), "_images": self._images and AttackedImages(self.x_adv, {})}

    def __repr__(self) -> str:
        robust = f", robust_correct={self.robust_correct}" * (self.suite != "clean")
        counts = f"n={self.n}, clean_correct={self.clean_correct}{robust}"
        return f"<Report of {self.title}: {counts}, {counted(len(self.warnings), 'warning')}>"

    def _repr_html_(self) -> str:
        return page(self._document, self._pictures, self._history, whole=False)

    def _kept(self) -> AttackedImages:
        if self._images is None:
            raise InputError(
                "This report holds no images: it was read from a file, made with "
                "keep_images=False, or had only corruptions."
            )
        return self._images

    def _lines(self) -> Iterator[Line]:
        report, attacked = self._document, self.suite != "clean"
        has_clean = fields.has_clean_images(report)
        yield from columns([], describe(report).items())
        classes = sorted(self.per_class, key=lambda c: c["robust_correct"] / c["n"])
        kinds = ["clean", "robust"][: 1 + attacked]
        first = "Weakest classes" if len(classes) > _MOST_CLASSES else "Class"
        yield from columns(
            [first, "Images", *["Clean" if has_clean else "Correct", "Robust"][: len(kinds)]],
            [
                [c["name"], c["n"], *[f"{c[f'{kind}_correct'] / c['n']:.1%}" for kind in kinds]]
                for c in classes[:_MOST_CLASSES]
            ],
        )
        yield from columns(
            ["Attack, alone" if self.individual else "After", "Budget", "Accuracy", "Seconds"],
            [
                [s["name"], s["budget"], f"{s['robust_accuracy']:.2%}", f"{s['seconds']:.1f}"]
                for s in self.stages
            ],
        )
        curve = [[f"{point['eps']:.6g}", with_interval(point, "robust")] for point in self.curve]
        yield from columns(["Radius", "Robust accuracy"], curve)
        if "minimum_radii" in report:
            (counts,) = curves_of(report, grid_for([report], 10)).values()
            rows = [[f"{radius:.4g}", f"{count / self.n:.2%}"] for radius, count in counts.items()]
            yield from columns(["Radius", "Accuracy, by the minimum radii"], rows)
        yield from columns(
            ["Threat model, alone", "Robust accuracy"],
            [[threat_name(t), with_interval(t, "robust")] for t in report.get("threats", ())],
        )
        yield from columns(*fields.corruption_table(report))
        if has_clean:
            yield Line(
                f"Clean accuracy: {with_interval(report, 'clean')}, {self.clean_correct} of "
                f"{self.n}; top-5 {self.top5_accuracy:.2%}"
            )
        if attacked:
            yield Line(
                f"Robust accuracy: {with_interval(report, 'robust')}, {self.robust_correct} of "
                f"{self.n}; {self.title}, {threat_name(report)}",
                "bold",
            )
        if "minimum_radii" in report:
            yield Line(f"Median minimum radius: {fields.median_radius(report)}", "bold")
        if "corruptions" in report:
            mean, note = self.corruptions["mean_accuracy"], fields.corruption_note(report)
            yield Line(f"Accuracy under corruptions: {mean:.2%}, {note}", "bold")
        yield from (Line(f"Warning: {warning}", "yellow") for warning in self.warnings)


def _write_json(report: Report, path: Path) -> None:
    write_text(path, json.dumps(report._document, ensure_ascii=False) + "\n")


def _write_page(report: Report, path: Path) -> None:
    write_text(path, page(report._document, report._pictures, report._history))


def _write_figure(report: Report, path: Path) -> None:
    write_bytes(path, as_figure(panels_of(report._document), path.suffix.lower()))


def _write_images(report: Report, path: Path) -> None:
    """What `numpy.savez` would write, but a few images at a time."""
    header = {"descr": "<f4", "fortran_order": False, "shape": tuple(report._kept().clean.shape)}
    others = {name: report.examples[name] for name in ("labels", "predictions")}
    if report.suite == "minimum":  # The images are then not those that the predictions are of.
        radii = [np.inf if radius is None else radius for radius in report.minimum_radii]
        others = {"labels": others["labels"], "minimum_radii": radii}
    with atomic(path) as partial:
        with partial.open("wb") as file:
            np.savez(file, format_version=_IMAGES_FORMAT, **others)
        with (
            zipfile.ZipFile(partial, "a") as archive,
            archive.open("images.npy", "w", force_zip64=True) as entry,
        ):
            np.lib.format.write_array_header_1_0(entry, header)
            for rows in report._kept().parts():
                entry.write(rows.numpy().astype("<f4", copy=False).tobytes())


WRITERS: dict[str, Callable[[Report, Path], None]] = {
    ".json": _write_json,
    ".html": _write_page,
    ".npz": _write_images,
    ".pdf": _write_figure,
    ".svg": _write_figure,
}
