from dataclasses import replace
from types import SimpleNamespace

import torch

from synthfundus.filters.pipeline import FilterPipeline
from synthfundus.filters.statistics import FilterStatistics
from synthfundus.transforms.batch import ImageBatch


def apply_channel_filters(colors, short_circuit):
    """Reject plain images whose red, green or blue level is above 0."""
    batch_sizes = []

    def build_filter(channel, name):
        def compute_scores(candidates):
            batch_sizes.append(len(candidates.images))
            return candidates.images.pixels[:, 0, 0, channel].float() - candidates.severities

        return SimpleNamespace(name=name, column=f"{name}_level", compute_scores=compute_scores)

    filters = [build_filter(*entry) for entry in enumerate(("red", "green", "blue"))]
    pipeline = FilterPipeline(filters, {f.name: 0 for f in filters})
    images = ImageBatch(torch.tensor(colors).byte()[:, None, None], torch.ones(len(colors), 4))
    statistics, severities = FilterStatistics(), [float(row) for row in range(len(colors))]
    decisions = replace(pipeline, short_circuit=short_circuit).apply(images, severities)
    for severity, decision in zip(severities, decisions, strict=True):
        statistics.record(severity, decision.rejection_reasons)
    return decisions, statistics.count_by_grade(pipeline.thresholds, 5), batch_sizes


def test_short_circuiting_skips_work_and_accepts_the_same_images():
    colors = [(9, 9, 0), (0, 9, 9), (0, 1, 2), (0, 0, 9)]
    all_decisions, all_counts, all_sizes = apply_channel_filters(colors, short_circuit=False)
    decisions, counts, sizes = apply_channel_filters(colors, short_circuit=True)
    assert (all_sizes, sizes) == ([4, 4, 4], [4, 3, 2])
    assert [d.rejection_reasons for d in decisions] == [["red"], ["green"], [], ["blue"]]
    assert decisions[2] == all_decisions[2]
    assert counts.accepted == all_counts.accepted
    assert sum(map(sum, counts.rejections.values())) == 3
    assert sum(map(sum, all_counts.rejections.values())) == 5


def test_no_filter_runs_after_every_candidate_is_rejected():
    decisions, _, sizes = apply_channel_filters([(9, 0, 0)] * 2, short_circuit=True)
    assert ([d.rejection_reasons for d in decisions], sizes) == ([["red"]] * 2, [2])
