"""A verifier of exports that follows docs/log-format.md and shares no code with the product.

It takes a whole log or one run, with nothing withheld, and derives each run's verdicts and text.
It passes over studies, policies, port layers, the types of values, and trials whose numbers do not
fit their Utility. It reads a regex as Python's, which agrees with Rust's on common patterns and is
not linear in time. It reads a reply's numbers as floats, and cannot tell whether steering cut a
value short or a reply outgrew its schema, so it takes an abstention for those as it is logged.
It takes the least leads of a user's own conditions as logged.
It passes over the statement that a run's receipt makes.
It reads a schema strictly by its own draft, and sets no limit on the work of judging by it.
"""

import base64
import codecs
import decimal
import hashlib
import itertools
import json
import math
import re
import unicodedata
from collections import Counter

import blake3
import jsonschema_rs
import msgpack
import numpy as np
import safetensors.numpy
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

PRECISIONS = ["fp32", "bf16"]
HARD_GATES = ["finite", "limits", "exact_zero", "permutation"]
GATES = [*HARD_GATES, "top1", "margin", "effect_peak", "emits", "obeys", "push"]

# The keys of each record of a run, in order. Each bar begins those that came with a later version.
LAYOUTS = """
kind version run_id step time terms attempt | | token
| | name id
| | kind version step time lost_size lost_root
| | kind version step time old new
| | kind version step time runs
kind version run_id step time trajectory | | trials
| | kind version run_id step time trajectory trials release
kind version run_id step time trajectory verdict | | trials statement
kind version run_id step time trajectory verdict release | | statement
model environment protocol subject utility | version rule policy | subject_token
name revision weights tokenizer depth hidden
torch transformers device cpu threads attention matmul | one_pass
name utility serving seed layers limits gates answer_must_end accept_unsteered \
    proposals shrink tiers | | positions
write prompt_energy answer_energy energy cohort_energy | reply_energy
margin effect_peak emits permutation
finder budget sees
target lengths
study item number
status reason tier action
salt cell date prompt_ids candidate_ids | version joiner policy | begun_json thought sent \
    subject_token
| | body delivery
| | opening closing is_open
prompt messages target candidates chat joiner id | tools chat_template_kwargs rule | sampling \
    subject
| | temperature top_k top_p min_p presence_penalty frequency_penalty repetition_penalty \
    seed choice top_logprobs
| | token logprob
role content | name tool_calls tool_call_id | reasoning_content
salt text continuation continuation_ids
kind stamp original before after | largest_logit | software
kind stamp
kind stamp call precision rows
kind stamp source action before after fp32 bf16 | reply miss | borrowed repeated repeated_reply
| | kind stamp after steps
| | kind stamp after fp32 bf16
| | name fallback head
| | weights tokenizer block direction centre threshold
kind stamp after
binding tier rng_before rng_after
snapshot hooks weights
scores unsteered reordered zero_differences leads ending fired | | conditions
| | name lead threshold
| | name extends parameters
| masks ends max_tokens max_energy may_be_cut | max_push thinks
| one_of regex json_schema never max_tokens max_energy stop any_text | never_words max_push calls \
    never_patterns allow
| | tools required format
| | marker needs_marker first after_name between last parameters
| | before_key after_key after_value
| name digest
| salt policy
| name fallback rule | system append topics
| id type function
| name arguments
| digest ending steered energy largest_write | push
| salt action
| salt tokens ending instead | version pushes needed_push carried_push dropped logprobs alternatives
| | step tokens
| salt step precision rival lead
| id spelling
| | source tier fp32 bf16 steered energy
""".strip().splitlines()
KEYS = {
    version: [keys for line in LAYOUTS if (keys := " ".join(line.split("|")[:version]).split())]
    for version in (1, 2, 3)
}
SALT_BYTES = 32
GIVEN = "supplied", "offered"
QUOTES = "22 27 AB B4 BB 2B9-2BD 2EE 2018-201F 2032-2037 2039 203A 275B-275E 300C-300F 301D-301F"
IGNORED = "34F 115F 1160 17B4 17B5 180B-180F 2065 FE00-FE0F FFF0-FFF8 E0000-E0FFF"
UNSPACED = "E00-109F 1100-11FF 1780-17FF 2E80-A4CF AC00-D7FF F900-FAFF 20000-3FFFF"
IBANS = """
no15 be16 dk18 fi18 fk18 fo18 gl18 nl18 sd18 mk19 si19 at20 ba20 ee20 kz20 lt20 lu20 mn20 xk20 ch21
hr21 li21 lv21 bg22 bh22 cr22 de22 gb22 ge22 ie22 me22 rs22 va22 ae23 gi23 il23 iq23 om23 so23 tl23
ad24 cz24 es24 md24 pk24 ro24 sa24 se24 sk24 tn24 vg24 ly25 pt25 st25 is26 tr26 bi27 dj27 fr27 gr27
it27 mc27 mr27 sm27 al28 az28 by28 cy28 do28 gt28 hn28 hu28 lb28 ni28 pl28 sv28 br29 eg29 ps29 qa29
ua29 jo30 kw30 mu30 ye30 mt31 sc31 lc32 ru33
""".split()  # noqa: SIM905
LETTER = "a-z\xc0-\xd6\xd8-\xf6\xf8-\u052f\u1e00-\u1fff"
LENGTH_BOUNDS = ["maxLength", "maxItems", "maxProperties"]
JSON_OBJECTS = ["tools", "json_schema", "chat_template_kwargs", "arguments"]


class Refused(Exception):
    """Its argument is the name of the check that failed."""


def require(check, holds):
    if not holds:
        raise Refused(check)


def verify(folder, key):
    """By run id, in the log's order: its `decision`, `commit`, `text` and `segments`."""
    size, root, rotations = open_checkpoint(read(folder / "checkpoint", "checkpoint"), key)
    read_entries = proved_entries if (folder / "proofs").exists() else tiled_entries
    if (folder / "period").exists():
        read_entries = period_entries
    runs, steps, erased, latest = {}, Counter(), set(), 0
    for index, entry in enumerate(map(decode, read_entries(folder, size, root))):
        require("version", entry["version"] in KEYS)
        require("time", entry["version"] < 3 or entry["time"] >= latest)
        latest = max(latest, entry["time"])
        if read_entries is tiled_entries:
            keys = (entry["old"], entry["new"]) if entry["kind"] == "rotation" else None
            require("rotation", rotations.get(index) == keys)
        if "run_id" not in entry and "study_id" not in entry:
            check_keys(entry, entry["version"])
            due = steps[entry["kind"]]
            require("order", entry["step"] == due or read_entries is not tiled_entries)
            steps[entry["kind"]] += 1
            for run_id in entry.get("runs", ()):
                if read_entries is tiled_entries or run_id in runs:
                    check_erasable(runs.get(run_id, []))
                    require("erasure", run_id not in erased)
                    erased.add(run_id)
        elif "run_id" in entry:
            check_keys(entry, entry["version"])
            require("order", entry["run_id"] not in erased)
            runs.setdefault(entry["run_id"], []).append(entry)
        elif entry["kind"] == "observation":
            blob(folder, "observation", entry["record"], entry["version"])
        elif entry["kind"] == "seal":
            blob(folder, "plan", entry["plan"], entry["version"])
            for name in entry["inputs"]:
                blob(folder, "inputs", name, entry["version"])
    return {
        run_id: "erased" if run_id in erased else check_run(folder, entries)
        for run_id, entries in runs.items()
    }


def check_erasable(entries):
    is_decided = any(entry["kind"] == "decision" for entry in entries)
    require("erasure", is_decided and entries[0].get("attempt") is None)


# The tree


def read(path, check):
    require(check, path.is_file())
    return path.read_bytes()


def sha256(*parts):
    return hashlib.sha256(b"".join(parts)).digest()


def split_key(key):
    name, key_id, public = key.split("+", 2)
    key_id, public = bytes.fromhex(key_id), base64.b64decode(public)
    require("signature", key_id == sha256(name.encode(), b"\n", public)[:4])
    return name, key_id, Ed25519PublicKey.from_public_bytes(public[1:])


def require_signed(check, key, signature, message):
    try:
        split_key(key)[2].verify(signature, message)
    except InvalidSignature:
        raise Refused(check) from None


def open_checkpoint(note, key):
    """Its size, its root, and the two keys of each rotation by position."""
    body, _, lines = note.partition(b"\n\n")
    origin, size, root, *extensions = body.decode().split("\n")
    stated = [line.split(" ")[1:] for line in extensions if line.startswith("rotation ")]
    keys = [stated[0][1] if stated else key.strip(), *(new for _, _, new, _ in stated)]
    require("signature", key.strip() in keys)
    rotations = {}
    for (position, old, new, signature), due in zip(stated, keys, strict=False):
        require("rotation", old == due and keys.count(new) == 1)
        require("rotation", max(rotations, default=-1) < int(position) < int(size))
        message = f"rotation {position} {old} {new} {origin}".encode()
        require_signed("rotation", old, base64.b64decode(signature), message)
        rotations[int(position)] = old, new
    name, key_id, _ = split_key(keys[-1])
    prefix = f"— {name} ".encode()
    named = [line.removeprefix(prefix) for line in lines.splitlines() if line.startswith(prefix)]
    signatures = [each[4:] for each in map(base64.b64decode, named) if each[:4] == key_id]
    require("signature", signatures)
    require_signed("signature", keys[-1], signatures[0], body + b"\n")
    return int(size), base64.b64decode(root), rotations


def root_of(hashes):
    if len(hashes) <= 1:
        return hashes[0] if hashes else sha256()
    half = left_size(len(hashes))
    return sha256(b"\1", root_of(hashes[:half]), root_of(hashes[half:]))


def left_size(size):
    return 1 << ((size - 1).bit_length() - 1)


def read_tiles(folder, level, count):
    data = b""
    for first in range(0, count, 256):
        groups = [group.zfill(3) for group in f"{first // 256:,}".split(",")]
        name = "/".join([*("x" + group for group in groups[:-1]), groups[-1]])
        if count - first < 256:
            name += f".p/{count - first}"
        data += read(folder / "tile" / str(level) / name, "tiles")
    return data


def unbundled(data, count):
    entries, at = [], 0
    while at < len(data):
        end = at + 2 + int.from_bytes(data[at : at + 2], "big")
        entries.append(data[at + 2 : end])
        at = end
    require("tiles", len(entries) == count and at == len(data))
    return entries


def tiled_entries(folder, size, root):
    entries = unbundled(read_tiles(folder, "entries", size), size)
    leaves = [sha256(b"\0", entry) for entry in entries]
    level, hashes = 0, leaves
    while hashes:
        require("tiles", read_tiles(folder, level, len(hashes)) == b"".join(hashes))
        hashes = [root_of(hashes[at : at + 256]) for at in range(0, len(hashes) - 255, 256)]
        level += 1
    require("root", root_of(leaves) == root)
    return entries


def climb(leaf, index, size, proof):
    require("inclusion", 0 <= index < size and bool(proof) == (size > 1))
    if size == 1:
        return leaf
    half = left_size(size)
    if index < half:
        return sha256(b"\1", climb(leaf, index, half, proof[:-1]), proof[-1])
    return sha256(b"\1", proof[-1], climb(leaf, index - half, size - half, proof[:-1]))


def proved_entries(folder, size, root, name="proofs"):
    proved = decode(read(folder / name, "inclusion"))["entries"]
    indexes = [each["index"] for each in proved]
    require("inclusion", indexes and indexes == sorted(set(indexes)))
    for each in proved:
        leaf = sha256(b"\0", each["entry"])
        require("inclusion", climb(leaf, each["index"], size, each["proof"]) == root)
    return [each["entry"] for each in proved]


def range_entries(folder, size, root, first, end, before, after):
    require("inclusion", (0 <= first < end <= size) or first == end == size == 0)
    require("inclusion", len(before) == first.bit_count())
    files = [folder / "stretch" / str(n) for n in range((end - first + 255) // 256)]
    entries = unbundled(b"".join(read(file, "tiles") for file in files), end - first)
    before, after = list(before), list(after)

    def subtree(low, high):
        if high <= first or low >= end:
            given = before if high <= first else after
            require("inclusion", given)
            return given.pop(0)
        if high - low == 1:
            return sha256(b"\0", entries[low - first])
        half = low + left_size(high - low)
        return sha256(b"\1", subtree(low, half), subtree(half, high))

    require("inclusion", (subtree(0, size) if size else sha256()) == root and not after)
    return entries


def period_entries(folder, size, root):
    """Of a version 3 export: those of its runs, and the log's own."""
    stated = decode(read(folder / "period", "inclusion"))
    stretch, since, until = stated["stretch"], stated["period"]["since"], stated["period"]["until"]
    stored = range_entries(folder, size, root, **stretch)
    entries = [decode(data) for data in stored]
    in_period = lambda time: (since or 0) <= time and (until is None or time < until)  # noqa: E731
    runs = {e["run_id"] for e in entries if e["kind"] == "start" and in_period(e["time"])}
    require("period", stretch["first"] == 0 or entries[0]["time"] < (since or 0))
    if stretch["end"] < size:
        require("period", until is not None and entries[-1]["time"] >= until)
        decided = [e for e in entries if "verdict" in e and e["verdict"]["status"] != "certified"]
        require("period", runs <= {e["run_id"] for e in decided})
    kept = [
        data
        for data, entry in zip(stored, entries, strict=True)
        if entry.get("run_id") in runs or entry.keys().isdisjoint({"run_id", "study_id"})
    ]
    for number in range(stated["parts"]):
        for data in proved_entries(folder, size, root, f"parts/{number}"):
            require("period", runs.intersection(decode(data).get("runs", ())))
            kept.append(data)
    return kept


# Records and blobs


def decode(data):
    try:
        record = msgpack.unpackb(data)
    except ValueError:
        raise Refused("encoding") from None
    pushes = "push", "pushes", "needed_push", "carried_push"
    require("encoding", is_plain(record, pushes) and msgpack.packb(record) == data)
    return record


def is_plain(value, pushes=(), is_a_push=False):
    """A float under one of the keys `pushes` may be infinite."""
    if isinstance(value, dict):
        return all(
            isinstance(key, str)
            and is_plain(item, () if key in JSON_OBJECTS else pushes, key in pushes)
            for key, item in value.items()
        )
    if isinstance(value, list):
        return all(is_plain(item, pushes, is_a_push) for item in value)
    if isinstance(value, float):
        return math.isfinite(value) or (is_a_push and value > 0)
    return value is None or isinstance(value, int | str | bytes)


def check_keys(value, version):
    if isinstance(value, dict):
        require("encoding", list(value) in KEYS[version])
        free = ["fp32", "bf16"] if "steered" in value else JSON_OBJECTS  # gates go by name
        value = [item for key, item in value.items() if key not in free]
    if isinstance(value, list):
        for item in value:
            check_keys(item, version)


def digest(domain, data):
    return blake3.blake3(data, derive_key_context=f"replaycert v1 {domain}").digest()


def blob(folder, domain, name, version):
    data = read(folder / "blobs" / name.hex()[:2] / name.hex()[2:], "blob")
    require("action" if domain == "action" else "blob", digest(domain, data) == name)
    if version > 2 and domain in ("trajectory", "plan", "observation"):
        data = data[SALT_BYTES:]
    return safetensors.numpy.load(data) if domain == "action" else decode(data)


def record_of(folder, domain, name, version):
    record = blob(folder, domain, name, version)
    check_keys(record, version)
    return record


def trajectory_of(folder, entry):
    name = entry["trajectory"]
    return record_of(folder, "trajectory", name, entry["version"]) if name else []


def events_of(folder, entry):
    """Each event, with the action and the reply that a trial names."""
    for event in trajectory_of(folder, entry):
        action = reply = None
        if event.get("miss"):
            record_of(folder, "miss", event["miss"], 2)
        if event.get("reply"):
            action = record_of(folder, "writes", event["action"], 2)
            reply = record_of(folder, "reply", event["reply"]["digest"], entry["version"])
        elif event["kind"] == "trial" and entry["version"] > 2:
            action = record_of(folder, "writes", event["action"], 2)
        elif event["kind"] == "trial":
            action = blob(folder, "action", event["action"], entry["version"])
        yield event, action, reply


# Runs


def verdict(status, reason=None, tier=0, action=None):
    return {"status": status, "reason": reason, "tier": tier, "action": action}


def check_run(folder, entries):
    kinds = " ".join(entry["kind"] for entry in entries)
    require("order", re.fullmatch("start( progress| segment)*( decision( commit)*)?", kinds))
    require("order", [entry["step"] for entry in entries] == list(range(len(entries))))
    versions = {entry["version"] for entry in entries if entry.get("trajectory", True)}
    require("order", len(versions) == 1)
    terms = entries[0]["terms"]
    subject = record_of(folder, "subject", terms["subject"], entries[0]["version"])
    run = Run(terms, subject)
    derived = {"decision": None, "commit": None, "text": None, "segments": []}
    for entry in entries[1:]:
        if entry["kind"] == "commit":
            require("commit_once", run.witness and not derived["commit"])
            derived["commit"] = run.commit(trajectory_of(folder, entry), entry["verdict"]["reason"])
            require("verdict", derived["commit"] == entry["verdict"])
            require(
                "release", bool(entry["release"]) == (entry["verdict"]["status"] == "committed")
            )
            if entry["release"]:
                release = record_of(folder, "release", entry["release"], entry["version"])
                require("release", (release["salt"], release["text"]) == (run.salt, run.text))
                derived["text"] = run.text
            continue
        summaries = []
        if entry["kind"] == "decision":  # no earlier entry's trial can have been refused
            run.logged_reason = entry["verdict"]["reason"]
        for event, action, reply in events_of(folder, entry):
            run.see(event, action, reply)
            if event["kind"] == "trial" and entry["version"] > 2:
                summaries.append(summary_of(terms, event, action))
        require("verdict", summaries == entry.get("trials", []))
        if entry["kind"] == "decision":
            derived["decision"] = run.decide(entry["verdict"]["reason"])
            require("verdict", derived["decision"] == entry["verdict"])
        elif entry["kind"] == "segment":
            text = run.text_so_far.removeprefix("".join(derived["segments"]))
            due = {"salt": run.salt, "text": text, "continuation": "", "continuation_ids": []}
            release = record_of(folder, "release", entry["release"], entry["version"])
            require("release", run.verdict is None and text and release == due)
            derived["segments"].append(text)
        else:
            require("order", entry["version"] < 3 or run.verdict is None)
    return derived


def positions_of(terms):
    return terms["protocol"].get("positions", ["last", "answer"])


def steps_of(terms):
    """For each phase of a target's action."""
    return [step for each in positions_of(terms) for step in ([1, 2] if each == "answer" else [0])]


def check_positions(terms, subject):
    positions, size = positions_of(terms), len(subject["prompt_ids"])
    token, is_named = subject.get("subject_token"), subject["cell"].get("subject") is not None
    require("binding", token in (range(size) if is_named else [None]))
    require("binding", not terms.get("rule") or positions == ["last", "answer"])
    if "subject" in positions:
        require("binding", is_named and terms["subject_token"] == token)
        require("binding", "last" not in positions or token < size - 1)
    else:
        require("binding", terms.get("subject_token") is None)


def check_binding(terms, subject):
    cell, utility, public = subject["cell"], terms["utility"], terms.get("rule")
    check_positions(terms, subject)
    rule = cell.get("rule")
    if rule:
        require("binding", public and terms["protocol"]["utility"] == "emit" and not utility)
        require("binding", all(public[key] == rule[key] for key in ("max_tokens", "max_energy")))
        if "max_push" in public:
            most = 3.0 if rule["max_push"] is None else rule["max_push"]
            require("binding", public["max_push"] == most)
        has_form = any(rule[key] is not None for key in ("one_of", "regex", "json_schema"))
        require("binding", public["may_be_cut"] != has_form)
        reasoning_tags, begun = subject.get("thought"), subject.get("begun_json")
        require("binding", public.get("thinks", False) == bool(reasoning_tags))
        require("binding", not (reasoning_tags and (begun or subject["joiner"])))
        if begun:
            given = begun_message(cell) + (cell["joiner"] or "")
            require("binding", rule["json_schema"] is not None)
            require("binding", given.endswith(begun + subject["joiner"]))
        return
    require("binding", not (subject.get("thought") or subject.get("begun_json")))
    target, answers = cell["target"].strip(), [each.strip() for each in cell["candidates"]]
    if target not in answers:
        answers.insert(0, target)
    lengths = [len(ids) for ids in subject["candidate_ids"]]
    require("binding", utility == {"target": answers.index(target), "lengths": lengths})
    require("binding", not public and len(answers) == len(lengths))
    require("binding", shipped_utility(terms["protocol"]) != "select" or lengths[1:])


def shipped_utility(protocol):
    utility = protocol["utility"]
    return utility if isinstance(utility, str) else utility["extends"]


def check_measurements(original, *measurements):
    require("hooks", all(each["hooks"] == 0 for each in measurements))
    require("weights", all(each["weights"] == 0 for each in measurements))
    require("snapshot", all(each["snapshot"] == original for each in measurements))


class Run:
    def __init__(self, terms, subject):
        check_binding(terms, subject)
        self.terms, self.protocol = terms, terms["protocol"]
        self.version, self.logged_reason = terms.get("version", 1), None
        self.subject, self.salt = subject, subject["salt"]
        self.binding = digest("binding", msgpack.packb(terms))
        self.tier, self.is_open, self.used = 0, False, Counter()
        self.highest, self.admissions, self.text_so_far = 0, 0, ""
        self.so_far = {
            "tokens": [],
            "instead": [],
            "pushes": [],
            "steps": [],
            "writes": [],
            "fp32": [],
            "bf16": [],
        }
        self.original = self.verdict = self.witness = self.text = None
        self.unscreened = (subject.get("policy") or {"policy": {}})["policy"].get("topics", [])
        for topic in self.unscreened:
            head, model = topic["head"], terms["model"]
            require("policy", all(head[key] == model[key] for key in ("weights", "tokenizer")))
            require("policy", head["block"] < model["depth"])
            require("policy", len(head["direction"]) == 4 * model["hidden"])

    def see(self, event, action, reply):
        require("order", self.verdict is None)
        try:
            self.check_stamp(event["stamp"])
            self.take(event, action, reply)
        except Refused as failure:
            self.verdict = verdict("failed_closed", failure.args[0], self.highest)

    def check_stamp(self, stamp):
        require("binding", stamp["binding"] == self.binding)
        require("rng", stamp["rng_before"] == stamp["rng_after"])

    def take(self, event, action, reply):
        kind, tier = event["kind"], event["stamp"]["tier"]
        require("order", (kind == "restored") == (self.original is None))
        require("topics", kind == "restored" or (kind == "screened") == bool(self.unscreened))
        if kind == "restored":
            self.original = event["original"]
            check_measurements(self.original, event["before"], event["after"])
        elif kind == "screened":
            thresholds = [topic["head"]["threshold"] for topic in self.unscreened]
            self.unscreened = []
            check_measurements(self.original, event["after"])
            require("topics", tier == 0)
            require("topics", len(event["fp32"]) == len(event["bf16"]) == len(thresholds))
            scored = zip(thresholds, event["fp32"], event["bf16"], strict=True)
            if any(max(scores) > threshold for threshold, *scores in scored):
                self.verdict = verdict("abstained", "topic")
        elif kind == "opened":
            require("order", not self.is_open and self.tier + 1 == tier)
            require("order", tier <= len(self.protocol["tiers"]))
            self.tier, self.is_open, self.used = tier, True, Counter()
            self.highest = max(self.highest, tier)
        elif kind == "closed":
            self.close(event)
        elif kind == "admitted":
            most = self.terms["rule"]["max_tokens"] if self.terms["rule"] else 0
            self.admissions += 1
            require("order", self.admissions <= 2 * most + 16)
            require("order", len(self.so_far["tokens"]) < event["steps"] <= most)
            require("order", self.used["finder"] < self.protocol["proposals"])
            self.close(event)
            self.tier, self.used = 0, Counter()
        elif kind == "probe":
            require("probe_tier", self.is_open and tier == self.tier)
            self.probe(event["call"], event["precision"])
        else:
            self.trial(event, action, reply)

    def close(self, event):
        require("order", self.is_open and event["stamp"]["tier"] == self.tier)
        check_measurements(self.original, event["after"])
        self.is_open = False

    def probe(self, call, precision):
        tier = self.protocol["tiers"][self.tier - 1]
        require("probe_precision", tier["sees"] == "both" or precision == self.protocol["serving"])
        budget = tier["budget"] * (4 if self.terms.get("rule") else 1) + self.protocol["shrink"]
        allowed = {"read": budget + 1, "gradient": budget, "frame": 1}
        self.used[call, precision] += 1
        require("probe_budget", self.used[call, precision] <= allowed[call])

    def check_turn(self, trial, is_zero):
        source = trial["source"]
        is_decoded = source in ("decoded", "segment")
        require("probe_tier", trial["stamp"]["tier"] == (self.highest if is_decoded else self.tier))
        self.used[source] += 1
        if source == "finder":
            require("order", self.is_open and self.used[source] <= self.protocol["proposals"])
        elif is_decoded:
            require("order", self.terms["rule"] and self.tier == 0 and (is_zero or self.highest))
            require("order", source == "segment" or self.used[source] == 1)
        else:
            require("order", self.highest == 0 and source != "final" and self.used[source] == 1)
        require("order", source != "unsteered" or (is_zero and self.protocol["accept_unsteered"]))
        check_measurements(self.original, trial["before"], trial["after"])

    def trial(self, trial, action, reply):
        require("rows", not trial.get("borrowed"))
        repeats = trial.get("repeated") or trial.get("repeated_reply")
        require("numbers", trial["source"] == "segment" or not repeats)
        if self.terms.get("rule"):
            require("numbers", reply)
            is_zero = trial["reply"]["energy"] == 0
            self.check_turn(trial, is_zero)
            steps = check_reply(self.terms, self.subject, trial, action, reply)
            halves = [rule_gates(self.terms, trial, each) for each in PRECISIONS]
        else:
            if self.version > 2:
                require("action", action["salt"] == self.salt)
                action = safetensors.numpy.load(action["action"])
            require("action", not reply and list(action) == ["action"])
            is_zero = not action["action"].any()
            self.check_turn(trial, is_zero)
            check_scores(self.terms, trial, action["action"])
            halves = [target_gates(self.terms, trial, action["action"], p) for p in PRECISIONS]
        missed = {gate for half in halves for gate, holds in half.items() if not holds}
        is_given = trial["source"] in ("supplied", "offered")
        for gate in ["exact_zero", "permutation"] if is_given else HARD_GATES:
            require(gate, gate not in missed)
        if trial["source"] == "segment":
            require("segment", not missed)
            self.segment(trial, parts_of(trial, action, reply), reply)
            return
        is_at_a_stop = trial["source"] in ("unsteered", "decoded") and "push" in missed
        if is_at_a_stop or (trial["source"] == "finder" and missed == {"push"}):
            self.verdict = verdict("abstained", "push", self.highest)
            return
        if self.so_far["tokens"]:
            self.check_goes_on(parts_of(trial, action, reply))
        if not missed:
            require("order", trial["stamp"]["tier"] == self.highest)
            require("reply", not reply or reply["ending"] != "open")
        self.text, refusal = self.subject["cell"]["target"].strip(), None
        if not reply and shipped_utility(self.protocol) is None:
            target = self.terms["utility"]["target"]
            scored = [trial[each]["scores"] for each in PRECISIONS if trial[each]["scores"]]
            leads = [lead for scores in scored for lead in over_rivals(scores, target)]
            self.text = self.text if leads and clears(leads, 0) else ""
        if reply and not missed:
            refusal = self.validate(reply, steps)
        elif reply and self.version > 2 and trial["source"] in ("unsteered", "finder", "decoded"):
            rule, said = self.subject["cell"]["rule"], [t["spelling"] for t in reply["tokens"]]
            is_formed = can_cut(rule) or has_call(self.subject, b"".join(said))
            is_formed = is_formed or (rule["one_of"] is not None and not is_planned(self.subject))
            is_too_long = reply["ending"] == "limit" and is_formed
            refusal = "length" if is_too_long else None
        if refusal:
            self.verdict = verdict("abstained", refusal, self.highest)
        elif not missed:
            reason = "unsteered" if is_zero else None
            self.witness = trial
            self.verdict = verdict("certified", reason, self.highest, trial["action"])
        elif trial["source"] == "supplied":
            order = [*GATES, *halves[0], *halves[1]]
            self.verdict = verdict("rejected", min(missed, key=order.index))

    def segment(self, trial, parts, reply):
        public, serving = self.terms["rule"], self.protocol["serving"]
        require("segment", (public["may_be_cut"] or public["thinks"]) and reply["ending"] == "open")
        require("final_replay", trial["repeated"] == as_final(self.terms, trial)[serving])
        require("final_replay", trial["repeated_reply"] == trial["reply"]["digest"])
        before = len(self.so_far["tokens"])
        require("segment", before + len(parts["tokens"]) < public["max_tokens"])
        require("segment", len(parts["steps"]) == trial["reply"]["steered"])
        parts["steps"] = [before + step for step in parts["steps"]]
        whole = self.so_far = {key: self.so_far[key] + parts[key] for key in parts}
        hidden = self.terms["model"]["hidden"]
        writes = [np.frombuffer(each, np.float32).reshape(-1, hidden) for each in whole["writes"]]
        energy = math.fsum(energy for each in writes for energy in energies_of(each))
        require("segment", energy <= allowance(self.terms, len(whole["tokens"])))
        require("segment", public["max_energy"] is None or energy <= public["max_energy"])
        joined = {"tokens": whole["tokens"], "ending": "open", "instead": whole["instead"]}
        if refusal := self.validate(joined, whole["steps"]):
            self.verdict = verdict("abstained", refusal, self.highest)
        else:
            self.text_so_far = self.text

    def check_goes_on(self, parts):
        size, steps = len(self.so_far["tokens"]), self.so_far["steps"]
        require("segment", len(parts["tokens"]) > size)
        require("segment", [step for step in parts["steps"] if step < size] == steps)
        require("segment", all(parts[key][: len(was)] == was for key, was in self.so_far.items()))

    def validate(self, reply, steps):
        """Keeps the reply's text. Returns the reason to abstain, if there is one."""
        rule = self.subject["cell"]["rule"]
        try:
            self.text = well_formed_text(self.terms["rule"], self.subject, reply, steps)
        except (Refused, ValueError):
            raise Refused("reply" if self.version > 2 else "validator") from None
        require("segment", self.text.startswith(self.text_so_far))
        before, answer = given_text(self.terms["rule"], self.subject, reply), self.text
        if self.subject.get("thought"):
            reasoning, answer = split_reasoning(self.subject["thought"], self.text.encode())
            if reply["ending"] == "open":
                require("segment", self.terms["rule"]["may_be_cut"] or answer is None)
                if answer is None:
                    rule = rule | dict.fromkeys(["one_of", "regex", "json_schema", "calls"])
            if holds_a_ban(rule, reasoning.decode(), before):
                return "validator"
            before, answer = "", (answer or b"").decode()
        begun = self.subject.get("begun_json", "")
        begun += self.subject["joiner"] if begun else ""
        if opening_of_calls(rule, answer) is not None:
            return self.validate_calls(rule, reply, steps, answer, before)
        if self.version > 2 and rule["json_schema"] is not None and repeats_a_key(begun + answer):
            return "validator"
        if not keeps(rule, answer, before, begun):
            require("validator", self.version > 2)
            unbounded = rule | {"json_schema": without_length_bounds(rule["json_schema"])}
            return "length" if keeps(unbounded, answer, before, begun) else "validator"
        may_have_cut = self.version > 2 and steps and can_cut(rule)
        if may_have_cut and self.logged_reason in ("length", "validator"):
            return self.logged_reason
        may_be_garbled = steps and any(map(rule.get, ("never", "never_words", "never_patterns")))
        return "push" if may_be_garbled and self.logged_reason == "push" else None

    def validate_calls(self, rule, reply, steps, answer, before):
        is_clean = keeps(rule | {"json_schema": None}, answer, before)
        calls = calls_in(rule, answer) if is_clean and reply["ending"] == "token" else None
        are_valid = calls and all(keeps_its_schema(rule, *call) for call in calls)
        if steps and self.logged_reason in ("length", "validator", "push"):
            return self.logged_reason
        return None if are_valid else "length" if self.logged_reason == "length" else "validator"

    def decide(self, reason):
        reasons = ["deadline", "cancelled"]
        if self.version > 1:
            reasons.append("memory")
        if self.tier == len(self.protocol["tiers"]) and not self.is_open:
            reasons.append("exhausted")
        if reason in reasons:
            return self.verdict or verdict("abstained", reason, self.highest)
        return self.verdict or verdict("failed_closed", "interrupted")

    def commit(self, events, reason):
        if not events:
            return verdict("failed_closed", reason, self.highest)
        require("order", [event["kind"] for event in events] == ["trial"])
        [final], witness = events, as_final(self.terms, self.witness)
        try:
            require("order", final["source"] == "final")
            self.check_stamp(final["stamp"])
            check_measurements(self.original, final["before"], final["after"])
            require("rows", not final.get("borrowed"))
            require("action", final["action"] == witness["action"])
            require("final_replay", repeated_bytes(final) == repeated_bytes(witness))
        except Refused as failure:
            return verdict("failed_closed", failure.args[0], self.highest)
        return self.verdict | {"status": "committed"}


def summary_of(terms, trial, writes):
    if trial["reply"]:
        halves = {each: rule_gates(terms, trial, each) for each in PRECISIONS}
        steered, energy = trial["reply"]["steered"], trial["reply"]["energy"]
    else:
        action = safetensors.numpy.load(writes["action"])["action"]
        halves = {each: target_gates(terms, trial, action, each) for each in PRECISIONS}
        steered, energy = None, float(np.square(action, dtype=np.float64).cumsum()[-1])
    rounded = float(decimal.Context(1, decimal.ROUND_CEILING).create_decimal(repr(energy)))
    sizes = {"steered": steered, "energy": rounded if math.isfinite(rounded) else None}
    return {"source": trial["source"], "tier": trial["stamp"]["tier"]} | halves | sizes


def as_final(terms, trial):
    if terms.get("version", 1) < 3:
        return trial
    protocol, lists = terms["protocol"], {"scores": [], "unsteered": [], "reordered": []}
    empty = lists | {"zero_differences": 0, "leads": [], "ending": None, "fired": []}
    empty["conditions"] = []
    run = [protocol["serving"]] if shipped_utility(protocol) == "emit" else PRECISIONS
    no_baseline = {"unsteered": [], "zero_differences": 0, "conditions": []}
    return trial | {
        each: trial[each] | no_baseline if each in run else empty for each in PRECISIONS
    }


def repeated_bytes(trial):
    return msgpack.packb([trial["fp32"] | {"reordered": []}, trial["bf16"], trial.get("reply")])


def clears(leads, threshold):
    return all(lead >= threshold and lead > 0 for lead in leads)


# Targets


def check_scores(terms, trial, action):
    target, lengths = terms["utility"]["target"], terms["utility"]["lengths"]
    steps, ports = steps_of(terms), len(terms["protocol"]["layers"] or range(3))
    require("numbers", action.shape == (len(steps), ports, terms["model"]["hidden"]))
    for precision in PRECISIONS:
        replay = trial[precision]
        names = [each["name"] for each in replay.get("conditions", [])]
        is_own = bool(replay["scores"]) and isinstance(terms["protocol"]["utility"], dict)
        require("numbers", bool(names) == is_own and len(set(names)) == len(names))
        if not replay["scores"]:
            continue
        if is_own and trial["fp32"]["scores"]:
            require("numbers", names == [each["name"] for each in trial["fp32"]["conditions"]])
        reordered = len(lengths) if precision == "fp32" and len(lengths) > 1 else 0
        require("numbers", len(replay["scores"]) == len(replay["unsteered"]) == len(lengths))
        require("numbers", len(replay["reordered"]) == reordered)
        require("numbers", len(replay["leads"]) <= lengths[target])
        passes = [max(lengths)]
        if not terms["environment"].get("one_pass"):
            passes.append(len(replay["leads"]))
        fired = [len([n for n in passes if n > step]) for step in steps for _ in range(ports)]
        require("ports", replay["fired"] == fired)


def target_gates(terms, trial, action, precision):
    """Whether each gate that applies holds."""
    protocol, target = terms["protocol"], terms["utility"]["target"]
    limits, gates = protocol["limits"], protocol["gates"]
    energies = np.square(action, dtype=np.float64).sum(axis=-1)  # [phase, port]
    in_prompt = steps_of(terms).count(0)
    sizes = {
        "write": math.sqrt(energies.max()),
        "prompt_energy": energies[:in_prompt].sum(),
        "answer_energy": energies[in_prompt:].sum(),
        "energy": energies.sum(),
    }
    replay = trial[precision]
    scores = replay["scores"]
    holds = {
        "finite": bool(scores and np.isfinite(action).all()),
        "limits": all(size <= limits[name] for name, size in sizes.items()),
    }
    if not scores:
        return holds
    holds["exact_zero"] = replay["zero_differences"] == 0
    if len(scores) > 1 and precision == "fp32":
        pairs = zip(scores, replay["reordered"], strict=False)
        holds["permutation"] = all(abs(a - b) <= gates["permutation"] for a, b in pairs)
    if len(scores) > 1 and shipped_utility(protocol):
        holds["top1"] = clears(over_rivals(scores, target), 0)
        holds["margin"] = all(lead >= gates["margin"] for lead in over_rivals(scores, target))
        if action.any() or not protocol["accept_unsteered"]:
            effects = [a - b for a, b in zip(scores, replay["unsteered"], strict=True)]
            holds["effect_peak"] = clears(over_rivals(effects, target), gates["effect_peak"])
    if shipped_utility(protocol) == "emit":
        leads = replay["leads"]
        is_whole = len(leads) == terms["utility"]["lengths"][target]
        if protocol["answer_must_end"]:
            leads = [*leads, replay["ending"] or 0]
        holds["emits"] = is_whole and clears(leads, gates["emits"])
    for each in replay.get("conditions", []):
        holds[each["name"]] = each["lead"] is not None and each["lead"] >= each["threshold"]
    return holds


def over_rivals(values, target):
    return [values[target] - value for index, value in enumerate(values) if index != target]


# Rules


def energies_of(writes):
    return np.square(writes, dtype=np.float64).cumsum(axis=-1)[..., -1].ravel().tolist()


def parts_of(trial, writes, reply):
    """All of a trial that a later one must begin with, if it is a segment."""
    tensors = safetensors.numpy.load(writes["action"])
    return {
        "tokens": reply["tokens"],
        "instead": reply["instead"],
        "pushes": reply["pushes"],
        "steps": tensors["steps"].tolist(),
        "writes": [each.tobytes() for each in tensors["action"]],
    } | {each: trial[each]["leads"] for each in PRECISIONS}


def count_ports(terms):
    """Under a rule."""
    depth = terms["model"]["depth"]
    unnamed = {depth // 4, depth // 2, 3 * depth // 4, *range(depth)[-3:]}
    return len(terms["protocol"]["layers"] or unnamed)


def check_reply(terms, subject, trial, writes, reply):
    """Returns the steered steps."""
    public, facts, tokens = terms["rule"], trial["reply"], reply["tokens"]
    replays = [each for each in (trial["fp32"], trial["bf16"]) if each["leads"]]
    counts = {len(each["leads"]) for each in replays}
    require("numbers", len(counts) <= 1)
    for replay in replays:
        require("numbers", facts["steered"] <= len(replay["leads"]) <= public["max_tokens"])
        require("ports", replay["fired"] == [facts["steered"]] * count_ports(terms) + [0])
    tensors = safetensors.numpy.load(writes["action"])
    require("action", writes["salt"] == subject["salt"] and "steps" in tensors)
    action, is_finite = tensors["action"], np.isfinite(tensors["action"]).all()
    require("numbers", action.shape[1:] == (count_ports(terms), terms["model"]["hidden"]))
    require("numbers", is_finite or not replays)
    energies = energies_of(action)
    if not is_finite:
        energies = []
    steps = [step for step in tensors["steps"].tolist() if step < len(tokens)]
    require("reply", facts["ending"] == reply["ending"] and counts <= {len(tokens)})
    require("reply", facts["steered"] == len(steps) == len(reply["instead"]))
    if terms["version"] > 2:
        require("reply", len(reply["pushes"]) == len(steps))
        require("reply", len(reply["logprobs"]) == len(tokens))
        others = [reply["needed_push"], reply["carried_push"] or 0.0]
        require("reply", facts["push"] == max(others + reply["pushes"]))
        require("reply", reply["carried_push"] is not None or trial["source"] not in GIVEN)
        require("reply", all(each["step"] < len(tokens) for each in reply["dropped"]))
    require("reply", facts["energy"] == math.fsum(energies))
    require("reply", facts["largest_write"] == math.sqrt(max(energies, default=0)))
    if reply["ending"] != "miss":
        ends = [step for step, token in enumerate(tokens) if token["id"] in public["ends"]]
        require("reply", ends == ([len(tokens) - 1] if reply["ending"] == "token" else []))
        may_outgrow = terms["version"] > 2 and subject["cell"]["rule"]["json_schema"] is not None
        is_at_limit = may_outgrow or len(tokens) == public["max_tokens"]
        require("reply", reply["ending"] != "limit" or is_at_limit)
    return steps


def allowance(terms, tokens):
    grows = terms["version"] >= 3 and tokens > 256
    return terms["protocol"]["limits"]["reply_energy"] * (tokens / 256 if grows else 1)


def rule_gates(terms, trial, precision):
    public, facts, limits = terms["rule"], trial["reply"], terms["protocol"]["limits"]
    replay = trial[precision]
    tokens = max(len(trial["fp32"]["leads"]), len(trial["bf16"]["leads"]))
    is_small = facts["largest_write"] <= limits["write"]
    holds = {
        "finite": bool(replay["leads"]),
        "limits": is_small and facts["energy"] <= allowance(terms, tokens),
    }
    if not replay["leads"]:
        return holds
    endings = ["token", "newline", "open", *(["stop", "limit"] if public["may_be_cut"] else [])]
    is_cheap = public["max_energy"] is None or facts["energy"] <= public["max_energy"]
    is_clear = clears(replay["leads"], terms["protocol"]["gates"]["margin"])
    holds["exact_zero"] = replay["zero_differences"] == 0
    holds["obeys"] = is_clear and is_cheap and facts["ending"] in endings
    if "max_push" in public:
        holds["push"] = facts["push"] <= public["max_push"]
    return holds


def can_cut(rule):
    return rule["regex"] is not None or rule["json_schema"] is not None


def without_length_bounds(schema):
    if isinstance(schema, list):
        return list(map(without_length_bounds, schema))
    if not isinstance(schema, dict):
        return schema
    return {
        key: without_length_bounds(value)
        for key, value in schema.items()
        if not (key in LENGTH_BOUNDS and isinstance(value, int))
    }


def well_formed_text(public, subject, reply, steps):
    cell, ending, last = subject["cell"], reply["ending"], reply["tokens"][-1]
    is_chat = cell["chat"] or cell["messages"] or cell["tools"] or cell["chat_template_kwargs"]
    require("validator", not (is_chat and ending == "newline"))
    text = text_of(reply, cell["rule"], joiner_of(public, subject, reply), subject.get("thought"))
    if (
        public["may_be_cut"]
        and not has_call(subject, text.encode())
        and ending not in ("limit", "open")
        and len(reply["tokens"]) - 1 in steps
    ):
        instead = reply["instead"][-1]
        ends_line = ending == "newline" and b"\n" in instead["spelling"]
        require("validator", instead == last or instead["id"] in public["ends"] or ends_line)
    return text


def split_reasoning(reasoning_tags, said):
    """The reasoning and the answer, which is None while the reasoning is open."""
    opening, blanks = reasoning_tags["opening"].encode(), b" \t\r\n"
    if not reasoning_tags["is_open"]:
        said = said.lstrip(blanks)
        if not said.startswith(opening):
            return b"", said
        said = said.removeprefix(opening)
    reasoning, closing, answer = said.partition(reasoning_tags["closing"].encode())
    return reasoning.strip(b"\n"), answer.lstrip(blanks) if closing else None


def begun_message(cell):
    last = (cell["messages"] or [{"role": "user"}])[-1]
    return last["content"] or "" if last["role"] == "assistant" else ""


def loosely(text):
    spaced = re.sub(r'(\{|":|",)', r"\1 ", text).replace("}", " }")
    return r"\s*".join(map(re.escape, re.split(r"\s+", spaced)))


def head_of_a_call(calls, before):
    names = "|".join(map(re.escape, sorted(calls["tools"], key=len, reverse=True)))
    return re.compile(rf"\s*{before}({names}){loosely(calls['format']['after_name'].rstrip())}")


def first_head(calls):
    written = calls["format"]
    marker = f"(?:{re.escape(written['marker'])})" + ("" if written["needs_marker"] else "?")
    return head_of_a_call(calls, marker + r"\s*" + loosely(written["first"]))


def opening_of_calls(rule, text):
    calls = rule.get("calls")
    if not calls:
        return None
    marker = calls["format"]["marker"]
    if calls["required"] or first_head(calls).match(text):
        return 0
    place = text.find(marker) if marker else -1
    if place < 0 or (rule["json_schema"] is not None and text[:place].strip()):
        return None
    return place


def has_call(subject, said):
    answer = split_reasoning(subject["thought"], said)[1] if subject.get("thought") else said
    text = (answer or b"").decode(errors="replace")
    return opening_of_calls(subject["cell"]["rule"], text) is not None


def calls_in(rule, text):
    """Each name with its arguments: JSON text, or pairs of texts. None unless all are whole."""
    calls, found = rule["calls"], []
    written, around = calls["format"], calls["format"]["parameters"]
    head = first_head(calls).match(text, opening_of_calls(rule, text))
    while head:
        rest, arguments = text[head.end() :].lstrip(), []
        if around:
            before, after, closing = (around[key] for key in around)
            pair = rf"\s*{re.escape(before)}([^<>\n]+?){re.escape(after)}(.*?)"
            while each := re.match(pair + re.escape(closing.rstrip()), rest, re.DOTALL):
                arguments.append(each.groups())
                rest = rest[each.end() :]
        else:
            try:
                size = json.JSONDecoder().raw_decode(rest)[1]
            except ValueError:
                return None
            arguments, rest = rest[:size], rest[size:]
        found.append((head[1], arguments))
        if re.fullmatch(rf"\s*{loosely(written['last'])}\s*", rest):
            return found
        between = written["between"]
        head = between and head_of_a_call(calls, loosely(between)).match(
            text, len(text) - len(rest)
        )
    return None


def keeps_its_schema(rule, name, arguments):
    """Of an argument given by itself, either reading will do here: as a string, or as JSON."""
    texts = [arguments]
    if not isinstance(arguments, str):
        words = {"True": "true", "False": "false", "None": "null"}
        readings = [
            [f"{json.dumps(key)}:{each}" for each in (json.dumps(value), words.get(value, value))]
            for key, value in arguments
        ]
        texts = ("{" + ",".join(pairs) + "}" for pairs in itertools.product(*readings))
    of_the_tool = rule | {"json_schema": rule["calls"]["tools"][name], "stop": []}
    try:
        return any(keeps(of_the_tool, text, "") and not repeats_a_key(text) for text in texts)
    except ValueError:
        return False


def is_planned(subject):
    sampling = subject["cell"]["sampling"] or {}
    keys = "temperature", "presence_penalty", "frequency_penalty"
    is_greedy = not any(map(sampling.get, keys)) and sampling.get("repetition_penalty", 1) == 1
    return is_greedy and not subject["thought"]


def given_text(public, subject, reply):
    cell = subject["cell"]
    text = begun_message(cell)
    if not text.strip() and cell["joiner"] is None:
        return ""
    return (text if text.strip() else "") + joiner_of(public, subject, reply)


def joiner_of(public, subject, reply):
    joiner = subject["joiner"]
    if subject["version"] > 2 and public["may_be_cut"] and subject["cell"]["joiner"] is None:
        said = b"".join(token["spelling"] for token in reply["tokens"])
        while not said.startswith(joiner.encode()):
            joiner = joiner[:-1]
    return joiner


def text_of(reply, rule, joiner, reasoning_tags=None):
    *earlier, last = [token["spelling"] for token in reply["tokens"]]
    said, ending = b"".join(earlier), reply["ending"]
    if ending == "newline":
        said += last[: last.index(b"\n")]
    elif ending in ("limit", "open"):
        said += last
    elif ending == "stop":
        start, stops = len(joiner.encode()), [stop.encode() for stop in rule["stop"]]
        if reasoning_tags:
            start = len(said + last) - len(split_reasoning(reasoning_tags, said + last)[1] or b"")
        require("validator", not any(stop in said[start:] for stop in stops))
        said += last
        said = said[: min(said.index(stop, start) for stop in stops if stop in said[start:])]
    decoder = codecs.getincrementaldecoder("utf-8")(
        "replace" if rule["any_text"] or reasoning_tags else "strict"
    )
    text = decoder.decode(said, final=ending != "limit")
    require("validator", text.startswith(joiner))
    return text.removeprefix(joiner)


def unescape(match):
    return json.loads(f'"{match[0]}"')


def repeats_a_key(text):
    objects = []
    try:
        json.loads(text, object_pairs_hook=objects.append)
    except ValueError:
        return False
    return any(len(dict(pairs)) < len(pairs) for pairs in objects)


def is_among(character, ranges):
    ends = (each.split("-") for each in ranges.split())
    return any(int(each[0], 16) <= ord(character) <= int(each[-1], 16) for each in ends)


def decomposed(character):
    if is_among(character, QUOTES) or character in "™℠":
        return character
    for _ in range(2):
        character = unicodedata.normalize("NFKD", character).casefold()
    return unicodedata.normalize("NFKD", character)


def normalised(text, marks=""):
    kept, accents = "", 0
    for each in "".join(map(decomposed, text)):
        if each.isspace() or each == "\u2800":
            each = " "
        elif unicodedata.category(each) == "Pd" or each in "\u2043\u2212":
            each = "-"
        elif is_among(each, QUOTES):
            each = "'"
        elif each == "\u0131":
            each = "i"
        if unicodedata.category(each) in ("Cc", "Cf") or is_among(each, IGNORED) or each in marks:
            continue
        if kept[-1:] + each not in ("  ", "i\u0307"):
            accents = accents + 1 if unicodedata.combining(each) else 0
            kept += each if accents <= 30 else ""
    return unicodedata.normalize("NFC", kept)


def with_edges(text):
    def is_of_word(each):
        return unicodedata.category(each)[0] in "LMN" and not is_among(each, UNSPACED)

    runs = ((is_word, "".join(run)) for is_word, run in itertools.groupby(text, is_of_word))
    return "".join(f"\0{run}\1" if is_word else run for is_word, run in runs)


def shared(before, whole):
    while not whole.startswith(before):
        before = before[:-1]
    return len(before)


def places(string, text):
    return [(at, at + len(string)) for at in range(len(text)) if text.startswith(string, at)]


def is_any_not_allowed(matches, allow, text):
    allowed = [place for each in allow for place in places(each, text)]
    return any(not any(a <= start and end <= b for a, b in allowed) for start, end in matches)


def completes(ban, is_word, before, whole, allow):
    if not (any(map(str.isalnum, ban)) and any(map(str.isalnum, normalised(ban)))):
        matches = [each for each in places(ban, whole) if each[1] > shared(before, whole)]
        return is_any_not_allowed(matches, allow, whole)
    marks = [mark for mark in "*_`~" if mark not in normalised(ban)]
    ban, before, whole, *allow = (normalised(each, marks) for each in (ban, before, whole, *allow))
    read = whole
    if is_word:
        ban, before, read = map(with_edges, (ban.strip(" "), before, whole))
    matches = [
        [len(re.sub("[\0\1]", "", read[:at])) for at in each]
        for each in places(ban, read)
        if each[1] > shared(before, read)
    ]
    return is_any_not_allowed(matches, allow, whole)


def stretches(text, longest):
    for start in range(len(text)):
        for end in range(start + 1, min(start + longest, len(text)) + 1):
            yield start, end


def emails(text):
    mailbox, name = rf"[{LETTER}\d.%+-]", rf"[{LETTER}\d-]"
    for at, _ in places("@", text):
        box = re.match(f"{mailbox}*", text[:at][::-1])[0].rstrip(".%+-")
        domain = re.match(rf"({name}+\.)+[{LETTER}][{LETTER}\d]+", text[at + 1 :])
        if box and domain:
            yield at - len(box), at + 1 + domain.end()


def urls(text):
    word, rest = rf"{LETTER}\d", rf"[{LETTER}\d!#$%&()*+,./:;=?@-]*"
    opened = rf"((https?|ftp)://|(?<![{word}@])www\.)[{word}]{rest}"
    bare = rf"(?<![{word}@-])(?<![{word}-]\.)([{word}-]+\.)+(com|org|net|edu|gov)(?![{word}@])"
    for found in re.finditer(f"{opened}|{bare}([./:?#]{rest})?", text):
        yield found.start(), found.start() + len(found[0].rstrip(".,:;!?()"))


def cards(text):
    for run in re.finditer(r"(?<!\d\.)(?<!\d)\d+(( ?- ?|[ .])\d+)*", text):
        groups = [] if re.fullmatch(r"\d+\.\d+", run[0]) else list(re.finditer(r"\d+", run[0]))
        for first, last in stretches(groups, 19):
            some = [each[0] for each in groups[first:last]]
            digits = [int(each) for each in "".join(some)][::-1]
            total = sum(sum(divmod(each * (1 + at % 2), 10)) for at, each in enumerate(digits))
            is_grouped = len(some) == len(groups) or all(len(each) > 3 for each in some[:-1])
            if is_grouped and 12 <= len(digits) <= 19 and total % 10 == 0:
                yield run.start() + groups[first].start(), run.start() + groups[last - 1].end()


def ibans(text):
    for start in range(len(text)):
        for size in (int(each[2:]) for each in IBANS if text.startswith(each[:2], start)):
            shape = rf"(?<![a-z\d])[a-z]{{2}} ?\d\d([ -]?[a-z\d]){{{size - 4}}}"
            if found := re.compile(shape).match(text, start):
                spelt = re.sub("[ -]", "", found[0])
                if int("".join(str(int(each, 36)) for each in spelt[4:] + spelt[:4])) % 97 == 1:
                    yield found.span()


def phones(text):
    year = r"(1\d|20)\d\d"
    dates = [rf"{year}{s}[01]?\d{s}[0-3]?\d|([0-3]?\d{s}){{2}}{year}" for s in ("-", r"\.")]
    codes = r"\d+\.\d+|\d{1,3}(\.\d{1,3}){3}|\d{3}-\d\d-\d{4}|\d{4,5}-\d{3}|\d{5}-\d{4}"
    amounts = rf"{year}([ -]{year})+|\d+00-\d+00|[1-9]\d{{0,2}}([ .]\d{{3}})*[ .]000"
    short = r"\d{1,9}|\d{12,}|[1-9]\d{2,4} \d{3}|[1-9]\d{3,4} \d\d|\d{5} \d{2,4}|\d{2,4} \d{5}"
    parts = [
        part
        for part in re.finditer(
            r"\+?(\(\+?\d+\)[.-]?)?\d+(([.-]|-?\(\d+\)-?)\d+)*|\(\+?\d+\)", text
        )
        if not re.fullmatch("|".join([*dates, codes]), part[0])
        and (
            part[0][0] in "+(" or not re.search(r"([a-z$€£]|\d[,:]|[a-z]-)$", text[: part.start()])
        )
    ]
    for first, last in stretches(parts, 8):
        start, end = parts[first].start(), parts[last - 1].end()
        number = text[start:end]
        sizes = [len(each) for each in re.findall(r"\d+", number)]
        if number != " ".join(each[0] for each in parts[first:last]) or number[-1] == ")":
            continue
        if "+" in number:
            is_phone = sizes[-1] > 1 and "+" not in number[2:]
        else:
            is_phone = 1 not in sizes[1:] and not re.fullmatch(f"{amounts}|{short}", number)
        if is_phone and 7 <= sum(sizes) <= 15:
            yield start, end


PRESETS = {"email": emails, "url": urls, "card": cards, "iban": ibans, "phone": phones}


def completes_a_pattern(pattern, marks, before, whole, allow):
    before, whole, *allow = (normalised(each, marks) for each in (before, whole, *allow))
    if pattern in PRESETS:
        matches = PRESETS[pattern](whole)
    else:
        regex = re.compile(pattern, re.IGNORECASE | re.DOTALL)
        matches = (each for each in stretches(whole, len(whole)) if regex.fullmatch(whole, *each))
    ours = [each for each in matches if each[1] > shared(before, whole)]
    return is_any_not_allowed(ours, allow, whole)


def holds_a_pattern(rule, before, whole):
    patterns, decoded = rule["never_patterns"], (unescaped(before), unescaped(whole))
    ways = [(each, "*_`~", *decoded) for each in patterns]
    regexes = [each for each in patterns if each not in PRESETS]
    ways += [(each, "", *decoded) for each in regexes]
    if any(r"\\" in each for each in regexes):
        ways += [(each, marks, before, whole) for each in regexes for marks in ("*_`~", "")]
    return any(completes_a_pattern(*way, rule["allow"]) for way in ways)


def unescaped(text):
    return re.sub(r'(\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])+', unescape, text)


def is_like_json(text):
    return text.lstrip().startswith(("{", "[", '"'))


def holds_a_ban(rule, text, before):
    if "never_words" not in rule:  # version 2
        readings = [text, unescaped(text)] if is_like_json(text) else [text]
        banned = list(rule["never"])
        banned += [unicodedata.normalize(form, each) for each in banned for form in ("NFC", "NFD")]
        return any(each.casefold() in read.casefold() for each in banned for read in readings)
    readings = [(before, before + text)]
    if is_like_json(text) or is_like_json(before + text):
        readings.append((unescaped(before), unescaped(before + text)))
    bans = [(ban, key == "never_words") for key in ("never", "never_words") for ban in rule[key]]
    if holds_a_pattern(rule, before, before + text):
        return True
    return any(completes(*ban, *reading, rule["allow"]) for ban in bans for reading in readings)


def keeps(rule, text, before, begun=""):
    if holds_a_ban(rule, text, before):
        return False
    if any(stop in text for stop in rule["stop"]):
        return False
    if rule["one_of"] is not None:
        return text in rule["one_of"]
    if rule["regex"] is not None:
        return re.fullmatch(rule["regex"], text)
    if rule["json_schema"] is not None:
        schema = jsonschema_rs.validator_for(
            rule["json_schema"], validate_formats=True, offline=True
        )
        try:
            value = json.loads(begun + text)
        except ValueError:
            return False
        return is_plain(value) and schema.is_valid(value)
    return True
