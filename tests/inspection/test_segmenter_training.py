import numpy as np
import pytest

from unspeckle.inspection.features import Orientation, compute_cell_planes, stack_views
from unspeckle.inspection.segmentation import build_pyramid
from unspeckle.simulation.panels import simulate_panel
from unspeckle.simulation.plates import solve_plate


def test_the_plate_solver_matches_the_clamped_square_plate():
    ones = np.ones((41, 41))
    # The centre of a clamped square of side a deflects by 0.00126 p a⁴ / D. The clamp of the
    # discrete plate lies between the first and the second node outside the grid.
    assert solve_plate(ones, 0 * ones, ones).max() == pytest.approx(0.00126 * 43**4, rel=0.02)


def test_a_plate_on_a_stiff_foundation_deflects_by_pressure_over_modulus():
    ones = np.ones((41, 41))
    assert solve_plate(ones, 4 * ones, ones)[20, 20] == pytest.approx(0.25, rel=1e-3)


def test_panels_are_reproducible_and_sound_ones_have_no_footprint():
    for seed in range(40):
        first, second = (
            simulate_panel((64, 80), np.random.default_rng(seed), defect_probability=seed % 2)
            for _ in range(2)
        )
        np.testing.assert_array_equal(first.phase, second.phase)
        assert abs(first.phase).max() <= np.float32(np.pi)
        assert seed % 2 or not first.footprints
        assert all(x.shape == (64, 80) and x.any() for x in first.footprints)


def test_every_level_has_the_slope_of_a_wrapped_ramp():
    y, x = np.indices((250, 300), np.float32)
    phase = np.angle(np.exp(1j * (2.0 * y - 0.5 * x)))
    ones = np.ones_like(phase)
    fine, coarse = build_pyramid(compute_cell_planes(np, phase, phase, ones, ones))
    for planes, pixel_count in ((fine, 2), (coarse, 4)):
        np.testing.assert_allclose(planes[0], 2.0 * pixel_count, rtol=1e-3)
        np.testing.assert_allclose(planes[1], -0.5 * pixel_count, rtol=1e-3)


def test_the_views_move_both_images_onto_the_part():
    planes = np.zeros((1, 9, 9))
    planes[0, 4 - 1, 4 + 3] = 1
    planes[0, 4 + 1, 4 - 3] = -1
    np.testing.assert_array_equal(stack_views(np, planes, (2, -6))[:, 4, 4], [0, -1, 1])


@pytest.mark.parametrize("shear", [(1, 3), (-3, 1), (3, -1), (-1, -3)])
def test_oriented_planes_are_those_of_the_oriented_map(shear):
    def compute_planes(phase):
        return compute_cell_planes(np, phase, phase, np.ones_like(phase), np.ones_like(phase))

    phase = np.random.default_rng(0).uniform(-1, 1, (12, 16))
    orientation = Orientation.from_shear(shear)
    oriented = orientation.transform_map(np, phase)
    planes = orientation.transform_planes(np, compute_planes(phase))
    np.testing.assert_allclose(planes, compute_planes(oriented), atol=1e-9)
    np.testing.assert_array_equal(orientation.restore_map(np, oriented), phase)
    marker = np.zeros((7, 7))
    marker[3 + shear[0], 3 + shear[1]] = 1
    assert orientation.transform_map(np, marker)[3 + 1, 3 + 3] == 1


def test_augmentation_gives_the_slopes_of_the_turned_map():
    torch = pytest.importorskip("torch")
    from unspeckle.training.segmentation import SegmentationBatch, augment_panel_batch

    def compute_views(phase):
        ones = np.ones_like(phase)
        return stack_views(np, compute_cell_planes(np, phase, phase, ones, ones), (2, 4))

    rng = np.random.default_rng(0)
    phase = rng.uniform(-1, 1, (16, 16))
    # The phase is passed as a target, to learn how the batch was turned.
    arrays = (compute_views(phase), (2, 4), phase, phase)
    batch = SegmentationBatch(*(torch.tensor(x)[None] for x in arrays))
    is_slope = np.arange(18) % 6 < 2
    for _ in range(12):
        views, _, turned, _ = (x[0].numpy() for x in augment_panel_batch(batch, rng))
        expected = compute_views(turned)[is_slope]
        gain = views[0, 3, 3] / expected[0, 3, 3]
        np.testing.assert_allclose(views[is_slope], gain * expected, atol=1e-6)


def test_a_training_step_reaches_every_weight():
    torch = pytest.importorskip("torch")
    from unspeckle.networks.segmenter import Segmenter
    from unspeckle.training import segmentation

    batch = segmentation.simulate_panel_batch([2, 64, 64], "panels", [], np.random.default_rng(0))
    with torch.no_grad():
        prepared = segmentation.prepare_panel_batch(batch)
    network = Segmenter()
    loss = segmentation.compute_segmentation_loss(network, prepared)
    loss.sum().backward()
    assert loss.shape == (2,)
    assert all(x.grad.isfinite().all() and x.grad.any() for x in network.parameters())
