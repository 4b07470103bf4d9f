"""The report of one evaluation: its results and images, which it prints, saves and displays."""

import itertools
import json
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from os import PathLike
from pathlib import Path
from typing import Any

from torch import Tensor

from ..errors import InputError, choose, reading
from ..files import check_writable, write_bytes, write_text, writing
from ..migrate.report import upgrade_report
from ..words import counted
from ._curves import accuracy_panels
from ._sections import facts, headlines, radius_sections, sections
from .charts import FIGURES, as_figure
from .images import AttackedImages, Picture
from .page import Epochs, render_page
from .pngs import check_pngs, write_pngs
from .record import read_json
from .results import FORMAT_VERSION, Results
from .text import Line, Printed, table_lines

_FIELDS = {*Results.model_fields, *Results.model_computed_fields}


class Report(Printed):
    """What `fnrobust.evaluate` or `fnrobust.certify` found. Each field of its JSON is an attribute.

    `print(report)` gives what the command prints, and a notebook shows the HTML page.

    Attributes:
        n: The number of images.
        clean_correct: How many the model classifies correctly.
        robust_correct: How many of those withstood every attack.
        clean_accuracy: The first count as a fraction.
        robust_accuracy: The second count as a fraction.
        proved: From `certify`, how many of the correct images no perturbation can break.
        broken: From `certify`, how many have an adversarial image.
        undecided: From `certify`, the rest of the correct images.
        warnings: Every reason that was found to doubt the figures.
        warning_codes: A stable word for each of those.
        results: All the fields, as one typed value.
    """

    def __init__(
        self,
        results: Results,
        *,
        images: AttackedImages | None = None,
        pictures: Sequence[Picture] = (),
        history: Epochs = (),
    ) -> None:
        self.results = results
        self._images = images
        self._pictures = pictures
        self._history = history

    @classmethod
    def load(cls, path: str | PathLike[str]) -> "Report":
        """Read a JSON report. It has the figures and the predictions, but not the images."""
        with reading(path, "a report of fnrobust evaluate"):
            stored = read_json(Path(path).expanduser(), FORMAT_VERSION)
            return cls(Results.model_validate(upgrade_report(stored)))

    @cached_property
    def x_adv(self) -> Tensor:
        """A float32 row for every image: the adversarial image, or else the clean one.

        After a search for minimum radii alone, it is the image of each minimum radius.
        The tensor is put together on the CPU when it is first asked for.

        Raises:
            InputError: If the clean images were too large to copy, and have changed since.
        """
        return self._require_images().whole()

    def drop_images(self) -> None:
        """Let go of what `x_adv` is made from. The page keeps its few pictures."""
        self._images = None

    def save(self, path: str | PathLike[str], *, suffix: str | None = None) -> None:
        """Write the figures to .json, the page to .html, or the attacked images to .npz.

        The curve of accuracy by radius goes to .pdf, .svg or .png. `suffix` chooses one of these
        formats, whatever the file is called.
        """
        path = Path(path).expanduser()
        suffix = (suffix or path.suffix).lower()
        writers: dict[str, Callable[[Path], None]] = {
            ".json": self._write_json,
            ".html": self._write_page,
            ".npz": self._write_images,
            **{kind: partial(self._write_figure, suffix=kind) for kind in FIGURES},
        }
        write = choose("kind of report", suffix, writers)
        check_writable(path)
        with writing(path):
            write(path)

    def save_pngs(self, folder: str | PathLike[str]) -> None:
        """Write each adversarial image of an evaluation in 8 bits, named by its example's number.

        They replace those that an earlier report wrote there.
        """
        images, examples = self._require_images(), self.results.examples
        check_pngs(self.results.bits, images.clean.shape)
        numbered = zip(
            examples.rows or range(self.results.n),
            itertools.chain.from_iterable(images.parts()),
            strict=True,
        )
        with writing(folder):
            found = itertools.compress(numbered, examples.adversarial or ())
            write_pngs(Path(folder).expanduser(), found)

    def to_dict(self) -> dict[str, Any]:
        """The JSON report as plain values."""
        return self.results.to_dict()

    def __getattr__(self, name: str) -> Any:
        if name not in _FIELDS:
            raise AttributeError(f"A report has no {name!r}.")
        return getattr(self.results, name)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *_FIELDS]

    def __getstate__(self) -> dict[str, Any]:
        """Images that are read on demand cannot be pickled, so the finished rows are."""
        images = None if self._images is None else AttackedImages(self.x_adv, {})
        return {**vars(self), "_images": images}

    def __repr__(self) -> str:
        results = self.results
        counts = f"n={results.n}, clean_correct={results.clean_correct}"
        if results.is_attacked:
            counts += f", robust_correct={results.robust_correct}"
        title = results.title
        if results.proof is not None:
            title = results.proof.title
            counts += f", proved={results.proved}"
        warnings = counted(len(results.warnings), "warning")
        return f"<Report of {title}: {counts}, {warnings}>"

    def _repr_html_(self) -> str:
        return render_page(self.results, self._pictures, self._history, whole=False)

    def _lines(self) -> Iterator[Line]:
        yield from table_lines(facts(self.results))
        for section in [*sections(self.results), *radius_sections(self.results)]:
            yield Line(section.title, "underline")
            yield from table_lines(section.table)
        for headline in headlines(self.results):
            yield Line(f"{headline.caption}: {headline.value}, {headline.note}", "bold")
        for warning, code in zip(self.results.warnings, self.results.warning_codes, strict=True):
            yield Line(f"Warning: {warning} [{code}]", "yellow")

    def _require_images(self) -> AttackedImages:
        if self._images is None:
            raise InputError(
                "This report holds no images: it was read from a file, made with "
                "keep_images=False, or had only corruptions."
            )
        return self._images

    def _write_json(self, path: Path) -> None:
        write_text(path, json.dumps(self.to_dict(), ensure_ascii=False) + "\n")

    def _write_page(self, path: Path) -> None:
        write_text(path, render_page(self.results, self._pictures, self._history))

    def _write_figure(self, path: Path, suffix: str) -> None:
        write_bytes(path, as_figure(accuracy_panels(self.results), suffix))

    def _write_images(self, path: Path) -> None:
        results = self.results
        arrays: dict[str, Any] = {"labels": results.examples.labels}
        if results.suite == "minimum":  # These images are not those that the predictions are of.
            radii = results.minimum_radii or []
            arrays["minimum_radii"] = [math.inf if radius is None else radius for radius in radii]
        else:
            arrays["predictions"] = results.examples.predictions
        self._require_images().write_npz(path, arrays)
