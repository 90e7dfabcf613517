"""Reads label tables as spreadsheets save them: any separator, title rows above the header, and empty rows."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from flawline.data.formats.builder import ImageAnnotationBuilder
from flawline.utils.errors import FlawlineError
from flawline.utils.files import read_text
from flawline.utils.limits import MAX_DOCUMENT_BYTES, MAX_TEXT_BYTES

# In order of preference, in the form that `normalise_column` returns.
IMAGE_COLUMNS = (
    *("filename", "imagename", "imagepath", "filepath", "imagefile", "imagefilename", "image", "file", "imgname"),
    *("imgpath", "imgfile", "img", "fname", "photo", "picture", "path", "imageid", "imgid", "name", "frame", "id"),
)
CLASS_COLUMNS = (
    *("class", "classname", "label", "labelname", "category", "categoryname", "defectname", "defecttype"),
    *("defectclass", "defect", "name", "type", "classid", "categoryid", "labelid"),
)
DEFAULT_CLASS = "defect"
_DELIMITERS = ",;\t|"
_MAX_HEADER_OFFSET = 16_384  # in bytes
_MAX_TITLE_LINE_COUNT = 30


class Table(NamedTuple):
    """A CSV file whose header has been found."""

    file: Path
    delimiter: str
    header: list[str]  # as the file writes it
    columns: list[str]  # as `normalise_column` returns them
    header_line: int  # line number, counted from 1

    def read_rows(self) -> Iterator[tuple[str, list[str]]]:
        """Yield the location and the cells of each row that is not empty, with at least one cell for each column."""
        csv.field_size_limit(MAX_TEXT_BYTES)  # one cell may hold a whole mask's run lengths
        lines = io.StringIO(read_text(self.file, MAX_DOCUMENT_BYTES), newline=None)
        for _ in range(self.header_line):
            lines.readline()
        # Without `strict`, one unclosed quotation mark would swallow all the rows below it.
        reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True, strict=True)
        try:
            for row in reader:
                cells = [cell.strip() for cell in row]
                if any(cells) and cells != self.header:  # concatenated files repeat the header
                    yield f"line {self.header_line + reader.line_num}", cells + [""] * (len(self.header) - len(cells))
        except csv.Error as error:
            line_number = self.header_line + reader.line_num
            raise FlawlineError(f"{self.file}, line {line_number} is not valid CSV ({error}). Repair it.") from error

    def check_other_cells(
        self, cells: list[str], known: set[int], builder: ImageAnnotationBuilder, location: str
    ) -> None:
        """Classify the `cells` of one row whose indices are not in `known`.

        `location` identifies the label within its file, in messages.
        """
        if any(cells[len(self.header) :]):
            builder.add_unsupported(location, f"has more cells than the header's {len(self.header)}. Correct it.")
        for index, name in enumerate(self.header):
            if index in known or not cells[index] or not (name or index):  # pandas leaves its first column unnamed
                continue
            field = {name or f"column {index + 1}": cells[index]}
            builder.check_region_fields(field, set(), location)
            builder.check_image_fields(field, set())


def list_csv_files(files: list[Path]) -> list[Path]:
    """Return the tables among `files`, without Kaggle's sample submissions, whose rows are placeholders."""
    tables = [file for file in files if str(file)[-4:].lower() in (".csv", ".tsv")]
    return [file for file in tables if "submission" not in file.stem.lower() and file.is_file()]


def find_table(file: Path, is_header: Callable[[list[str]], bool]) -> Table | None:
    """Return `file` as a table if `is_header` accepts the normalised cells of one of its first lines."""
    try:
        with file.open("rb") as stream:
            head = stream.read(_MAX_HEADER_OFFSET)
    except OSError as error:
        raise FlawlineError(f"Cannot read {file}: {error.strerror}. Check the path and its permissions.") from error
    # An unrelated table need not be UTF-8. A label table that is not gets its message from `read_rows`.
    lines = head.replace(b"\0", b"").splitlines()[:_MAX_TITLE_LINE_COUNT]
    for line_number, line in enumerate(lines, 1):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line.decode("utf-8-sig", "ignore")], delimiter=delimiter), [])
            columns = [normalise_column(cell) for cell in cells]
            if is_header(columns):
                return Table(file, delimiter, [cell.strip() for cell in cells], columns, line_number)
    return None


def normalise_column(name: str) -> str:
    """Return the column `name` in lower case, without separators and without the unit "px"."""
    return re.sub(r"[(\[](px|pixels?)[)\]]|[\W_]", "", name.lower())


def normalise_class_name(cell: str) -> str:
    """Return the class name in `cell`. pandas writes the ids of a column that has empty cells as 1.0."""
    return re.sub(r"^(\d+)[.,]0$", r"\1", cell)


def find_column(columns: list[str], names: Iterable[str], excluded: int | None = None) -> int | None:
    """Return the index in `columns` of the first of `names` that is there, other than the index `excluded`."""
    return next((columns.index(name) for name in names if name in columns and columns.index(name) != excluded), None)
