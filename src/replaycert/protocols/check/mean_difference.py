"""A static vector as the mean difference between targets and their rivals."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import count

import numpy as np

from replaycert.abi.vector import Vector
from replaycert.certs.terms import Subject
from replaycert.engine.rows import Floats, Site
from replaycert.protocols.frame.audited_model import AuditedModel
from replaycert.protocols.methods.prompt_batch import PromptBatch
from replaycert.runtime.sizing import RunSize


def mean_difference(
    model: AuditedModel, subjects: Sequence[Subject], layers: Sequence[int]
) -> Vector:
    """At the first token where they part. Labels weigh alike, so that their tokens cancel."""
    sites = [Site(layer, "output") for layer in layers]
    found = model.side_by_side(partial(_difference, model, sites), subjects, RunSize.of)
    by_label = defaultdict(list)
    for subject, difference in zip(subjects, found, strict=True):
        by_label[subject.target].append(difference)
    means = np.mean([np.mean(differences, axis=0) for differences in by_label.values()], axis=0)
    return Vector(dict(zip(layers, means, strict=True)))


def _difference(model: AuditedModel, sites: Sequence[Site], subject: Subject) -> Floats:
    """[site, hidden], the mean over one cell's rivals."""
    batch = PromptBatch(model, "fp32", [subject.prompt_ids])
    # A tree has no row for an answer's last token, so each gets one more.
    variant = batch.variant(0, [(*ids, 0) for ids in subject.candidate_ids])
    [trace] = batch.run([variant], sites)
    hidden = np.stack([trace.captured[site] for site in sites], axis=1)  # [rows, site, hidden]
    row_of = variant.tree.row_of
    target = subject.target_ids
    rivals = [ids for ids in subject.candidate_ids if ids != target]
    differences = []
    for rival in rivals:
        end = next(length for length in count(1) if target[:length] != rival[:length])
        differences.append(hidden[row_of[target[:end]]] - hidden[row_of[rival[:end]]])
    mean: Floats = np.mean(differences, axis=0)
    return mean
