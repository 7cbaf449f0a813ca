"""Writing files, and the folders of owners whose names differ only in case, which the disk of a Mac ignores."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from fedgraph.files import folder_in, folder_names, folders_in, write_file
from fedgraph.graph.array_files import save_arrays
from fedgraph.graph.storage import open_partitions
from fedgraph.transport.credentials import Credentials
from tests.processes import summary_of

NAMES = ["ACME", "Acme", "acme"]


def distinct(folder):
    """How many entries a disk that ignores case would see."""
    return len({path.name.lower() for path in folder.iterdir()})


def test_names_without_a_twin_are_their_own_folders():
    assert folder_names(["Bank A", "client-0", "É", "é"]) == {
        "Bank A": "Bank%20A",
        "client-0": "client-0",
        "É": "%C3%89",
        "é": "%C3%A9",
    }


def test_folders_that_the_release_made_keep_their_owners(tmp_path):
    assert folder_names(NAMES, present=NAMES) == {name: name for name in NAMES}
    assert folder_names(NAMES, present=["Acme"])["Acme"] == "Acme"
    assert folder_names(NAMES, present=["Acme"])["ACME"] != "ACME"


@pytest.mark.parametrize("made", [NAMES, NAMES[1:], NAMES[2:]])
def test_a_folder_is_found_again_whichever_others_exist(tmp_path, made):
    folders = folders_in(tmp_path, NAMES)
    for name in made:
        folders[name].mkdir()
    assert distinct(tmp_path) == len(made)
    assert folders_in(tmp_path, NAMES) == folders
    assert [folder_in(tmp_path, name) for name in made] == [folders[name] for name in made]


def test_twins_get_their_own_partitions_states_and_certificates(command, tmp_path):
    rows = "".join(f"n{number},{NAMES[number % 3]},{number % 2},{number % 7}.5\n" for number in range(60))
    (tmp_path / "nodes.csv").write_text("id,owner,label,x\n" + rows)
    (tmp_path / "edges.csv").write_text("source,target\n" + "".join(f"n{i},n{i + 1}\n" for i in range(59)))
    tables = ("data=tables", "data.nodes=nodes.csv", "data.edges=edges.csv", "data.label=label", "data.features=[x]")
    for _ in range(2):
        command("partition", *tables, "partition=column", "partition.column=owner", "out=parts", "overwrite=true")
        command("certs", f"names=[{','.join(NAMES)}]", "out=certs")
    assert (distinct(tmp_path / "parts"), distinct(tmp_path / "certs")) == (3, 4)
    assert sorted(partition.name for partition in open_partitions(tmp_path / "parts")) == NAMES
    assert [Credentials.load(tmp_path / "certs", name).name for name in NAMES] == NAMES

    command("simulate", "data=partitions", "data.root=parts", "strategy=ditto", "rounds=1", "out=run")
    command("simulate", "out=run", "resume=true", "rounds=2")
    command("predict", "run=run", "out=scores.csv")
    assert distinct(tmp_path / "run/clients") == 3
    assert sorted(summary_of(tmp_path / "run")["clients"]) == NAMES


@pytest.mark.parametrize("kind", ["file", "missing", "hard link", "symbolic link"])
def test_a_recycled_file_leaves_nothing_of_its_own_and_spoils_no_copy(kind, tmp_path):
    old, new, backup = (tmp_path / name for name in ("old", "new", "backup"))
    backup.write_bytes(b"a longer content")
    if kind == "file":
        old.write_bytes(backup.read_bytes())
    elif kind != "missing":
        (old.hardlink_to if kind == "hard link" else old.symlink_to)(backup)
    write_file(new, [b"ne", memoryview(b"w")], recycled=old)
    assert (new.read_bytes(), backup.read_bytes()) == (b"new", b"a longer content")
    assert sorted(tmp_path.iterdir()) == [backup, new]


def test_the_safetensors_library_reads_arrays_of_every_type_and_layout(tmp_path):
    arrays = {code: np.arange(6).astype(code).reshape(2, 3).T for code in "?bBhHiIlLefd"}
    arrays |= {"scalar": np.array(1.5), "empty": np.zeros((0, 3)), "strided é": np.arange(9)[::2]}
    save_arrays(tmp_path / "file", 1, {}, arrays)
    loaded = load_file(tmp_path / "file")
    assert loaded.keys() == arrays.keys()
    for name, array in arrays.items():
        np.testing.assert_array_equal(loaded[name], array, strict=True)


def test_more_parts_than_one_system_call_takes_are_all_written(tmp_path):
    parts = [memoryview(bytes([number % 256] * 4 * (number % 3))).cast("I") for number in range(3000)]
    write_file(tmp_path / "parts", parts)
    assert (tmp_path / "parts").read_bytes() == b"".join(parts)
