"""Read Parquet files and Excel workbooks as rows of text. Each needs its library, which is an extra."""

import importlib
import zipfile
from pathlib import Path
from types import ModuleType


def _library(name: str, extra: str, path: Path) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise ValueError(
            f"{path}: reading it needs `pip install {name.partition('.')[0]}`, the {extra} extra"
        ) from None


def _as_text(cell: object) -> str:
    """A list looks as it would in a CSV. A whole number has no `.0`, which a column with gaps would give it."""
    if cell is None or cell != cell or isinstance(cell, dict | bytes):
        return ""
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)


def read_parquet(path: Path, max_bytes: int) -> list[list[str]]:
    """The column names, and then the rows."""
    parquet, pyarrow = _library("pyarrow.parquet", "parquet", path), _library("pyarrow", "parquet", path)
    try:
        with parquet.ParquetFile(path) as file:
            rows, size = [file.schema_arrow.names], 0
            for batch in file.iter_batches(batch_size=256):
                if (size := size + batch.nbytes) > max_bytes:
                    raise ValueError(f"{path}: larger than the limit of {max_bytes:,} bytes")
                columns = [map(_as_text, column.to_pylist()) for column in batch.columns]
                rows += map(list, zip(*columns, strict=True))
    except pyarrow.ArrowException as error:
        raise ValueError(f"{path}: not a whole Parquet file: {error}") from None
    return rows


def read_workbook(path: Path, max_bytes: int) -> dict[str, list[list[str]]]:
    """The rows of each sheet, by its name. A formula gives the value that was saved with it."""
    openpyxl = _library("openpyxl", "xlsx", path)
    try:
        with open(path, "rb") as file:
            if sum(part.file_size for part in zipfile.ZipFile(file).infolist()) > max_bytes:
                raise ValueError(f"larger than the limit of {max_bytes:,} bytes")
            sheets = {}
            for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
                sheet.reset_dimensions()  # some programs save wrong ones
                sheets[sheet.title] = [list(map(_as_text, row)) for row in sheet.iter_rows(values_only=True)]
            return sheets
    except (zipfile.BadZipFile, KeyError, SyntaxError, ValueError) as error:
        raise ValueError(f"{path}: cannot be read as a workbook: {error}") from None
