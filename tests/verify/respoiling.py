"""Any export with one record spoilt, then hashed and signed again, as its key's holder could."""

from functools import cache

from replaycert.audit.blobs import Blobs
from replaycert.audit.checkpoint import Checkpoint, Verifier
from replaycert.audit.merkle import Frontier
from replaycert.audit.tiles import Tiles, blob_path, write_file, write_tiles
from replaycert.certs.entries import read_entry
from replaycert.verify.signed_log import SignedLog
from replaycert.wire.encoding import digest
from tests.verify.forging import SIGNER
from tests.verify.spoiling import edited


@cache
def parts_of(fixture):
    """Each run's or study's entries, and the domain and bytes of each blob that they name."""
    tiles, key = Tiles(fixture / "export"), Verifier.parse((fixture / "log.key").read_text())
    blobs, parts = Blobs(tiles.blob), {}
    for _, data in SignedLog(tiles, key).entries():
        entry = read_entry(data)
        attempt = getattr(entry, "attempt", None)
        entries, named = parts.setdefault(attempt.study if attempt else entry.id, ([], {}))
        parts[entry.id] = entries, named
        entries.append(data)
        named |= {name: (domain, tiles.blob(name)) for domain, name in blobs.references(entry)}
    return list({id(part[0]): part for part in parts.values()}.values())


def respoilt_export(fixture, folder, choices):
    """Five bytes: a run or a study, a record, two for a place in it, and what to put there."""
    part, record, high, low, how = choices[:5].ljust(5, b"\0")
    entries, blobs = parts_of(fixture)[part % len(parts_of(fixture))]
    records = [(None, None, data) for data in entries]
    records += [(name, domain, data) for name, (domain, data) in blobs.items()]
    name, domain, data = records[record % len(records)]
    records[record % len(records)] = name, domain, edited(data, 256 * high + low, how, how < 224)
    while stale := [(n, digest(d, data)) for n, d, data in records if n and n != digest(d, data)]:
        old, new = stale[0]
        records = [(new if n == old else n, d, data.replace(old, new)) for n, d, data in records]

    tree, entries = Frontier(), [data for name, _, data in records if name is None]
    for entry in entries:
        tree.append(entry)
    write_tiles(folder, entries)
    write_file(folder, "checkpoint", SIGNER.sign(Checkpoint("forger", tree.size, tree.root)))
    for name, _, data in records[len(entries) :]:
        write_file(folder, blob_path(name), data)
    return str(SIGNER.verifier)
