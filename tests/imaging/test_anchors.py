import itertools

import numpy as np
import pytest

from flawline.imaging.anchors import compute_anchor_coverage, fit_aspect_ratios


def make_box_sizes(ratios):
    return np.column_stack([np.ones(len(ratios)), ratios])


@pytest.mark.parametrize("seed", range(5))
def test_fit_aspect_ratios_has_lowest_error_of_all_partitions(seed):
    log_ratios = np.sort(np.random.default_rng(seed).normal(0, 2, 14))
    partitions = (np.split(log_ratios, split_indices) for split_indices in itertools.combinations(range(1, 14), 3))
    best_partition = min(partitions, key=lambda clusters: sum(cluster.var() * len(cluster) for cluster in clusters))
    assert fit_aspect_ratios(make_box_sizes(np.exp(log_ratios)), 4) == pytest.approx(
        [np.exp(cluster.mean()) for cluster in best_partition], rel=1e-3
    )


def test_fit_aspect_ratios_returns_only_distinct_ratios():
    assert fit_aspect_ratios(make_box_sizes([1.0, 1 + 1e-7, 1 - 1e-15])) == (1.0,)
    assert fit_aspect_ratios(make_box_sizes([0.1, 0.1, 8])) == (0.1, 8.0)


def test_anchor_coverage_matches_computed_value():
    assert compute_anchor_coverage(make_box_sizes([1, 2.2, 2.3, 1 / 2.3]), [1]) == 0.5  # at 2.25 the IoU is 0.5


def test_check_finds_known_best_ratios_of_gc10(real_data_directory, run_cli):
    (statistics,) = run_cli("check", real_data_directory / "gc10-det", "--json").json_lines
    assert statistics["anchor_ratios"] == pytest.approx([0.039, 0.129, 0.594, 1.285, 3.048], rel=0.02)


def test_check_fits_ratios_to_tianchi_labels_without_images(real_data_directory, run_cli):
    (statistics,) = run_cli("check", real_data_directory / "tianchi/fabric", "--json").json_lines
    assert (statistics["format"], statistics["boxes"], len(statistics["anchor_ratios"])) == ("Tianchi", 4866, 5)
