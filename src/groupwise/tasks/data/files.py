"""Reading one data file. Its content decides how, because names lie."""

import codecs
import logging
import re
from collections.abc import Collection
from pathlib import Path

from groupwise.errors import UsageError, first_line
from groupwise.tasks.data.delimited import read_delimited
from groupwise.tasks.data.json_rows import read_json
from groupwise.tasks.data.table import MAX_ROW_CHARACTERS, Table, too_large

log = logging.getLogger(__name__)

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_OTHER_FORMATS = {
    b"PK\x03\x04": "a spreadsheet or a zip file. Save it as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "a spreadsheet. Save it as CSV",
    b"\x1f\x8b": "compressed. Unpack it",
    b"\x28\xb5\x2f\xfd": "compressed. Unpack it",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the data with git lfs pull",
}
_UTF8_SEQUENCE = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe1-\xef][\x80-\xbf]{2}")
_JSON_START = re.compile(r'\s*(?:\{\s*["}]|\[\s*[\[{"\]])')


def _encoding(raw: bytes) -> str:
    if marked := [encoding for mark, encoding in _MARKS.items() if raw.startswith(mark)]:
        return marked[0]
    even, odd = raw[0:200:2].count(0), raw[1:200:2].count(0)
    return "utf-8" if 4 * max(even, odd) <= len(raw[:200]) else "utf-16-be" if even > odd else "utf-16-le"


def decode(raw: bytes, name: str) -> str:
    """The text, with every line ending as a newline."""
    encoding = _encoding(raw)
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        # A file that is partly UTF-8 is damaged, and no Windows-1252 file.
        is_utf8 = len(_UTF8_SEQUENCE.findall(raw)) > raw.decode(errors="replace").count("\ufffd") // 10
        text = raw.decode("cp1252", "replace")
        if encoding != "utf-8" or is_utf8 or "\ufffd" in text or "\0" in text:
            line = raw[: error.start].decode(encoding, "replace").count("\n") + 1
            raise UsageError(
                f"{name}, line {line}: this is not {encoding.upper()} text. Save the file as UTF-8."
            ) from None
        log.info("%s is not UTF-8, so it is read as Windows-1252.", name)
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")


def refuse_other_formats(raw: bytes, name: str) -> None:
    for start, what in _OTHER_FORMATS.items():
        if raw.startswith(start):
            raise UsageError(f"{name} is {what}.")


def _read_parquet(path: Path) -> Table:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path) as file:
            for group in map(file.metadata.row_group, range(file.num_row_groups)):
                if group.total_byte_size > MAX_ROW_CHARACTERS * max(1, group.num_rows):
                    raise too_large(str(path))
            return Table.numbered(str(path), file.read().to_pylist())
    except (pa.ArrowException, OSError, UnicodeError, OverflowError) as error:
        raise UsageError(f"{path} is damaged or no Parquet file: {first_line(error)}") from error


def read_file(path: Path, known: Collection[str]) -> Table:
    """`known` holds the plain names of the columns that matter, by which a header is found."""
    name, suffix = str(path), path.suffix.lower()
    try:
        with path.open("rb") as file:
            raw = file.read(4)
            if raw == b"PAR1":
                return _read_parquet(path)
            raw += file.read()
    except OSError as error:
        raise UsageError(f"Cannot read the data file {path}: {error.strerror}.") from error
    refuse_other_formats(raw, name)
    if suffix == ".parquet":
        return _read_parquet(path)
    text = decode(raw, name)
    if "json" in suffix or _JSON_START.match(text):
        return read_json(text, name)
    return read_delimited(text, name, known, tabs_first=suffix == ".tsv")
