import json
from base64 import b64decode

import pytest

from replaycert import EvidenceError
from replaycert.audit import merkle

SIZE = 20
ENTRIES = [bytes([n]) for n in range(SIZE)]


def plain_root(entries):
    """RFC 6962, section 2.1, as it is written."""
    if len(entries) == 1:
        return merkle.leaf_hash(entries[0])
    split = max(2**n for n in range(8) if 2**n < len(entries))
    return merkle.parent_hash(plain_root(entries[:split]), plain_root(entries[split:]))


def nodes(level, position):
    return plain_root(ENTRIES[position << level : (position + 1) << level])


def spoilt(proof):
    for index, part in enumerate(proof):
        yield [*proof[:index], bytes([part[0] ^ 1]) + part[1:], *proof[index + 1 :]]
        yield [*proof[:index], *proof[index + 1 :]]
    yield [*proof, bytes(32)]


def test_the_frontier_follows_the_definition():
    tree = merkle.Frontier()
    for size, entry in enumerate(ENTRIES, start=1):
        assert all(nodes(level, at) == found for level, at, found in tree.append(entry))
        assert tree.root == plain_root(ENTRIES[:size]) == merkle.Frontier.of(nodes, size).root


@pytest.mark.parametrize("size", range(1, SIZE + 1))
def test_every_proof_holds_and_every_corruption_of_it_fails(size):
    root = plain_root(ENTRIES[:size])
    for index in range(size):
        leaf, old = merkle.leaf_hash(ENTRIES[index]), plain_root(ENTRIES[: index + 1])
        merkle.check_inclusion(
            leaf, index, size, proof := merkle.prove_inclusion(nodes, index, size), root
        )
        for bad in spoilt(proof):
            with pytest.raises(EvidenceError):
                merkle.check_inclusion(leaf, index, size, bad, root)
        proof = merkle.prove_consistency(nodes, index + 1, size)
        merkle.check_consistency(index + 1, size, proof, old, root)
        for bad, old_root in [*((p, old) for p in spoilt(proof)), (proof, bytes(32))]:
            with pytest.raises(EvidenceError):
                merkle.check_consistency(index + 1, size, bad, old_root, root)


def fails(case):
    proof = [b64decode(part) for part in case["proof"] or []]
    try:
        if "leafIdx" in case:
            leaf, root = (b64decode(case[key] or "") for key in ("leafHash", "root"))
            merkle.check_inclusion(leaf, case["leafIdx"], case["treeSize"], proof, root)
        else:
            roots = (b64decode(case[key] or "") for key in ("root1", "root2"))
            merkle.check_consistency(case["size1"], case["size2"], proof, *roots)
    except EvidenceError:
        return True
    return False


def test_the_196_cases_of_transparency_dev(public_data):
    cases = {path: json.loads(path.read_text()) for path in public_data.glob("merkle/**/*.json")}
    assert len(cases) == 196
    assert [path for path, case in cases.items() if fails(case) != case["wantErr"]] == []
