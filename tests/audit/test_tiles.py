import pytest

from replaycert import BadInput, EvidenceError
from replaycert.audit.checkpoint import Checkpoint, Signer, Verifier
from replaycert.audit.merkle import Frontier
from replaycert.audit.tiles import Tiles, tile_path, write_tiles
from replaycert.verify.tree import signed_entries

TESSERA_KEY = "example.com/log/testdata+33d7b496+AeHTu4Q3hEIMHNqc6fASMsq3rKNx280NI+oO5xCFkkSx"
SIGNER = Signer("ours", bytes(32))
CHECKPOINT = Checkpoint("ours", 3, bytes(32))


def files(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.mark.parametrize("size", range(16))
def test_tesseras_checkpoints_open_and_its_tiles_are_ours(size, public_data, tmp_path):
    theirs = public_data / "tessera/log"
    checkpoint = Verifier.parse(TESSERA_KEY).open((theirs / f"checkpoint.{size}").read_bytes())
    entries = [entry for _, entry in signed_entries(Tiles(theirs), checkpoint)]
    write_tiles(tmp_path, entries)
    assert len(entries) == size
    assert len(files(tmp_path)) == (2 if size else 0)
    assert files(tmp_path).items() <= files(theirs).items()


def test_tile_paths_follow_the_specification():
    assert tile_path(0, 1234067, 256) == "tile/0/x001/x234/067"
    assert tile_path("entries", 5, 8) == "tile/entries/005.p/8"


@pytest.mark.parametrize("size", [255, 256, 257, 65_793])
def test_tiles_of_several_levels_read_back_and_are_all_checked(size, tmp_path):
    entries, tree = [str(n).encode() for n in range(size)], Frontier()
    for entry in entries:
        tree.append(entry)
    write_tiles(tmp_path, entries)
    checkpoint = Checkpoint("log", size, tree.root)
    assert [entry for _, entry in signed_entries(Tiles(tmp_path), checkpoint)] == entries
    top = max(path for path in files(tmp_path) if path.parts[1].isdigit())
    assert int(top.parts[1]) == (size >= 256) + (size >= 65_536)
    (tmp_path / top).write_bytes(bytes(32))
    with pytest.raises(EvidenceError, match="root"):
        list(signed_entries(Tiles(tmp_path), checkpoint))


def test_keys_survive_their_text_form():
    assert Verifier.parse(str(SIGNER.verifier)).open(SIGNER.sign(CHECKPOINT)) == CHECKPOINT
    assert Signer.parse(SIGNER.secret()).sign(CHECKPOINT) == SIGNER.sign(CHECKPOINT)
    for text in (str(SIGNER.verifier).replace("ours", "mine"), SIGNER.secret(), "key"):
        with pytest.raises(BadInput):
            Verifier.parse(text)


def test_a_witnesss_cosignature_is_passed_over_and_is_not_enough():
    witnessed = Signer("witness", b"w" * 32).sign(CHECKPOINT)
    both = SIGNER.sign(CHECKPOINT) + witnessed.splitlines(keepends=True)[-1]
    assert SIGNER.verifier.open(both) == CHECKPOINT
    with pytest.raises(EvidenceError, match="not signed by ours"):
        SIGNER.verifier.open(witnessed)
