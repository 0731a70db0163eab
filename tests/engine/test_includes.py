"""The check on the direction of the engine's includes can fail."""

import pytest
from checks.includes import faults

FILES = {
    "matmul/tile": "# Tile.\n\ncdef enum:\n    ROWS = 6\n",
    "ops/dense": "# Dense.\n#\n# Needs: matmul/tile\n\ncdef int dense_rows():\n    return ROWS\n",
}


def engine_of(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / f"{name}.pyx").write_text(text)
    (folder / "compiled.pyx").write_text("".join(f'include "{name}.pyx"\n' for name in files))
    return folder


def test_stated_needs_that_point_down_pass(tmp_path):
    assert faults(engine_of(tmp_path, FILES)) == []


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (FILES | {"matmul/tile": FILES["matmul/tile"] + "x = dense_rows()\n"}, "included after"),
        (FILES | {"ops/dense": "cdef int dense_rows():\n    return ROWS\n"}, "Needs: matmul/tile"),
        (FILES | {"ops/dense": "# Needs: matmul/tile\n"}, "must say"),
        (dict(reversed(FILES.items())), "in the order"),
    ],
)
def test_each_kind_of_fault_is_found(tmp_path, files, message):
    assert message in faults(engine_of(tmp_path, files))[0]
