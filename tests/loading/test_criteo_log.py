import gzip
import io
import math
import tarfile
import tracemalloc
from pathlib import Path

import pandas as pd
import pytest

from dlkit import CriteoBinDataset, write_criteo_bin
from dlkit.loading import criteo_log

SAMPLE = Path(__file__).parents[2] / "data" / "criteo_synthetic.tsv"
TEXT = SAMPLE.read_text()


def line(label="1", count="5", category="0000002a"):
    return "\t".join([label, count, *["1"] * 12, category, *["ffffffff"] * 25]) + "\n"


@pytest.fixture
def convert(tmp_path):
    def run(content):
        (tmp_path / "log").write_bytes(content.encode() if isinstance(content, str) else content)
        return write_criteo_bin(tmp_path / "log", tmp_path / "out.bin")

    return run


def test_every_value_of_the_sample_arrives(convert, monkeypatch):
    monkeypatch.setattr(criteo_log, "CHUNK_ROWS", 64)
    rows = [text.split("\t") for text in TEXT.splitlines()]
    numerical, categorical, labels = CriteoBinDataset(convert(TEXT), 10_000)[0]
    assert labels.tolist() == [int(row[0]) for row in rows]
    counts = [math.log(int(field or 0) + 3) for row in rows for field in row[1:14]]
    assert numerical.flatten().tolist() == pytest.approx(counts)
    hashes = [[int(field or "0", 16) for field in row[14:]] for row in rows]
    assert (categorical.long() % 2**32).tolist() == hashes


@pytest.mark.parametrize(
    "content",
    [
        gzip.compress(TEXT.encode()),
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", "\r"),
        "\ufeff" + TEXT,
        TEXT[:-1],
        TEXT.replace("\n", "\n\n" + "\t" * 39 + "\n"),
        TEXT.upper(),
        TEXT.replace("\t", " \t "),
    ],
    ids=["gzip", "crlf", "cr", "bom", "no last newline", "blank rows", "upper case", "padded"],
)
def test_a_log_saved_another_way_converts_the_same(convert, content):
    assert convert(content).read_bytes() == convert(TEXT).read_bytes()


NAMES = ["label", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27))]
ROWS = pd.read_csv(SAMPLE, sep="\t", names=NAMES, dtype=dict.fromkeys(NAMES[14:], str))


@pytest.mark.parametrize(
    "content",
    [
        TEXT.replace("\t", ","),
        TEXT.replace("\n", "\t\n"),
        ROWS.to_csv(index=False),
        ROWS.to_csv(index_label="Id"),
        ROWS.to_csv(sep=";", quoting=1),
        ROWS[sorted(NAMES)].to_csv(sep="\t", index=False),
        ROWS[:9].to_csv(index=False) + ROWS[9:].to_csv(index=False),
    ],
    ids=[
        "commas",
        "closed",
        "header",
        "ids",
        "quoted with an index",
        "columns in another order",
        "two files joined",
    ],
)
def test_rows_as_they_are_passed_around_convert_the_same(convert, content):
    assert convert(content).read_bytes() == convert(TEXT).read_bytes()


def archived(mode):
    with tarfile.open(fileobj=(content := io.BytesIO()), mode=mode) as archive:
        archive.add(SAMPLE, "train.txt")
    return content.getvalue()


def test_numbers_may_be_spelled_as_pandas_and_spreadsheets_write_them(convert):
    assert convert(line("1.0", count="5.0", category="2a")).read_bytes() == convert(line()).read_bytes()


def test_counts_too_low_for_the_logarithm_stay_finite_with_one_warning(convert):
    with pytest.warns(UserWarning, match=r"below -2 \(2 in all\)"):
        path = convert(line(count="-3") + line(count="-2") + line(count="-40"))
    assert CriteoBinDataset(path, 3)[0][0][:, 0].tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (line().replace("\t", ","), "expected 40 fields but found 1"),
        (line()[2:], "expected 40 fields but found 39"),
        (line(label="label"), "the label is 'label'"),
        (line(count="1,234"), "field 2 is '1,234'"),
        (line(count="1.234"), "field 2 is '1.234'"),
        (line(count="nan"), "field 2 is 'nan'"),
        (line(category="1.23E+10"), "field 15 is '1.23E\\+10'"),
        (line(category="123456789a"), "field 15 is '123456789a'"),
        (line(category="12 34 56"), "field 15 is '12 34 56'"),
    ],
)
def test_a_bad_row_is_named_by_its_line_and_the_old_output_survives(convert, monkeypatch, bad, message):
    monkeypatch.setattr(criteo_log, "CHUNK_ROWS", 1)
    path = convert(line())
    with pytest.raises(ValueError, match=f"Line 4 of 'log': {message}"):
        convert(line() * 2 + "\n" + bad + line())
    assert path.stat().st_size == 160
    assert sorted(file.name for file in path.parent.iterdir()) == ["log", "out.bin"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n", "has no rows"),
        (gzip.compress(TEXT.encode())[:-900], "damaged"),
        (TEXT.encode("utf-16"), "UTF-8"),
        (archived("w:gz"), "Unpack it"),
        (archived("w"), "Unpack it"),
        (archived("w:bz2"), "Unpack it"),
        (ROWS.drop(columns="label").to_csv(index_label="Id"), "no column named label. Check"),
    ],
    ids=["empty", "cut short", "utf-16", "tar.gz", "tar", "bz2", "no labels"],
)
def test_an_unusable_log_leaves_no_output(convert, tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        convert(content)
    assert [file.name for file in tmp_path.iterdir()] == ["log"]


def test_an_interrupt_leaves_no_output(convert, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(criteo_log, "_pack", interrupt)
    with pytest.raises(KeyboardInterrupt):
        convert(TEXT)
    assert [file.name for file in tmp_path.iterdir()] == ["log"]


def test_the_log_is_never_overwritten(tmp_path):
    log = tmp_path / "log"
    log.write_text(TEXT)
    with pytest.raises(ValueError, match="the log itself"):
        write_criteo_bin(log, log)
    assert log.read_text() == TEXT


def test_memory_does_not_grow_with_the_log(tmp_path, monkeypatch):
    def peak(copies):
        (tmp_path / "log").write_text(TEXT * copies)
        tracemalloc.start()
        try:
            write_criteo_bin(tmp_path / "log", tmp_path / "out.bin")
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    monkeypatch.setattr(criteo_log, "CHUNK_ROWS", 50)
    assert peak(1) * 2 > peak(20)
