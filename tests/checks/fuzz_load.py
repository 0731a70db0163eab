"""Any file must load or give a ValueError, and what loads must not crash when used.

A zip's checksums would stop nearly every changed byte, so most inputs are instead read as edits
to a fixture's manifest, which is then zipped anew.
"""

import copy
import json
import sys
import warnings
import zipfile
from contextlib import suppress
from pathlib import Path

TESTS = Path(__file__).parents[1]
ODD = [
    None,
    True,
    0,
    -1,
    1,
    2**31,
    10**30,
    0.5,
    -1e308,
    "",
    "relu",
    [],
    {},
    [0],
    {"float": "nan"},
    {"tuple": []},
    {"array": 0},
]


def places(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


def damage(members, choose):
    manifest = json.loads(members["manifest.json"])
    for _ in range(choose.ConsumeIntInRange(0, 3)):
        spots = list(places(manifest))
        (node, key), (other, other_key) = (choose.PickValueInList(spots) for _ in range(2))
        action = choose.ConsumeIntInRange(0, 2)
        if action:
            node[key] = copy.deepcopy(
                choose.PickValueInList(ODD) if action == 1 else other[other_key]
            )
        else:
            del node[key]
    members["manifest.json"] = json.dumps(manifest).encode()
    if choose.ConsumeBool():
        name = choose.PickValueInList(list(members))
        members[name] = overwritten(members[name], choose)


def overwritten(content, choose):
    at, patch = choose.ConsumeIntInRange(0, len(content)), choose.ConsumeBytes(8)
    return content[:at] + patch + content[at + len(patch) :]


def main():
    import atheris

    with atheris.instrument_imports(include=["bpfast"]):
        import bpfast.formats.files
    sys.path.append(str(TESTS))
    import zoo

    warnings.simplefilter("ignore")
    path, fixtures = (
        Path(sys.argv.pop(1), "model"),
        sorted(TESTS.glob("formats/fixtures/*/*.bpfast")),
    )

    def try_one(data):
        choose = atheris.FuzzedDataProvider(data)
        fixture = choose.PickValueInList(fixtures)
        if choose.ConsumeIntInRange(0, 4) == 0:
            path.write_bytes(overwritten(fixture.read_bytes(), choose))
        else:
            with zipfile.ZipFile(fixture) as archive:
                members = {name: archive.read(name) for name in archive.namelist()}
            damage(members, choose)
            with zipfile.ZipFile(path, "w") as archive:
                for name, content in members.items():
                    archive.writestr(name, content)
        with suppress(ValueError):
            model = bpfast.load(path)
            zoo.outputs(model)
            if getattr(model, "max_iter", 0) < 10:
                zoo.train_on(model)

    atheris.Setup(sys.argv, try_one)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
