"""The PyTorch modules: their fixed parts against closed forms, and against the model files."""

from pathlib import Path

import numpy as np
import pytest
import xarray

torch = pytest.importorskip("torch")

from torch.fx.experimental import _config as meta_config
from torch.nn import functional

from unspeckle import denoise, estimate, measure
from unspeckle.metrics import phase_error
from unspeckle.models import runtime
from unspeckle.models.runtime import WEIGHTS_DIRECTORY
from unspeckle.networks import devices
from unspeckle.networks.blocks import build_block_bases
from unspeckle.networks.catalogue import NETWORKS, load_weights
from unspeckle.networks.fusion import FusionHead
from unspeckle.networks.operations import build_cell_kernel, to_cells, to_pixels, wrap_phase
from unspeckle.networks.published import NormalisedConv
from unspeckle.networks.resampling import CellDownsampler, CellUpsampler, UnwrappedCells
from unspeckle.networks.smoother import MultiscaleSmoother
from unspeckle.simulation.scenes import simulate_indexed_scene

HAS_GPU = torch.cuda.is_available()
FORMAT_1_DIRECTORY = Path(__file__).with_name("data")


@pytest.fixture(scope="module")
def cuda():
    """The options that select CUDA. Without a GPU, the same modules run on the CPU."""
    with pytest.MonkeyPatch.context() as patch:
        if not HAS_GPU:
            engine = devices.TorchEngine
            patch.setattr(devices, "TorchEngine", lambda name, path, _: engine(name, path, "cpu"))
        yield {"device": "cuda"}
    runtime._load_cached_model.cache_clear()


@pytest.mark.skipif(HAS_GPU, reason="there is a GPU")
def test_without_a_gpu_cuda_is_refused(noisy):
    runtime._load_cached_model.cache_clear()
    for function in (denoise, estimate, measure):
        with pytest.raises(ValueError, match="no CUDA device"):
            function(noisy, device="cuda")


@pytest.mark.parametrize("name", ["default", "fast"])
@pytest.mark.parametrize("shape", [(1, 1), (1, 37), (7, 5), (64, 96), (201, 590)])
def test_the_shipped_file_equals_its_module(name, shape, cuda):
    scene = simulate_indexed_scene((201, 590), "defects", 0, 1)
    field = (scene.amplitude * np.exp(1j * scene.phase))[: shape[0], : shape[1]]
    assert phase_error(denoise(field, method=name, **cuda), denoise(field, method=name)) < 1e-4


@pytest.mark.parametrize("name", ["default", "fast"])
def test_a_format_1_file_equals_the_module_that_it_migrates_to(name, cuda):
    """The map needs no padding, where the graph of format 1 depends on the absolute phase."""
    scene = simulate_indexed_scene((160, 192), "defects", 0, 1)
    options = {"method": name, "model": FORMAT_1_DIRECTORY / f"{name}-0.onnx"}
    on_cpu = denoise(scene.phase, **options)
    assert phase_error(denoise(scene.phase, **options, **cuda), on_cpu) < 1e-4
    assert phase_error(on_cpu, scene.truth) < 0.5 * phase_error(scene.phase, scene.truth)


def test_the_uncertainty_and_the_published_networks_run_on_cuda(noisy, cuda):
    np.testing.assert_allclose(estimate(noisy, **cuda).sigma, estimate(noisy).sigma, rtol=0.01)
    for method in ("sdcnn", "dncnn"):
        on_cuda, on_cpu = (denoise(noisy[:37, :41], method=method, **x) for x in (cuda, {}))
        assert phase_error(on_cuda, on_cpu) < 1e-3


def test_maps_of_one_shape_run_as_one_batch_and_do_not_mix(noisy, cuda, monkeypatch):
    maps = xarray.DataArray([noisy[:64, :96], -noisy[50:114, :96], noisy[:64, 50:146]])
    expected = denoise(maps)
    batch_sizes = []
    run_batch = runtime.Model.run_batch

    def record_batch_size(model, output_names, inputs):
        batch_sizes.append(len(inputs["phase"]))
        return run_batch(model, output_names, inputs)

    monkeypatch.setattr(runtime.Model, "run_batch", record_batch_size)
    for _ in range(3):  # on a GPU, the third call replays a graph
        actual = denoise(maps, **cuda)
        assert max(map(phase_error, actual.values, expected.values, strict=True)) < 1e-4
    assert batch_sizes == [3] * 3


@pytest.mark.parametrize("name", ["default", "fast"])
def test_every_tensor_follows_the_module_to_its_device(name):
    phase = torch.ones(2, 1, 70, 90, device="meta")
    with meta_config.patch(meta_nonzero_assume_all_nonzero=True):
        clean, sigma = NETWORKS[name]().to("meta").eval()(phase, phase)
    assert clean.is_meta and sigma.is_meta


def test_the_callers_precision_is_restored():
    with devices.use_full_precision():
        assert torch.backends.cudnn.conv.fp32_precision == "ieee"
    assert torch.backends.cudnn.conv.fp32_precision == "tf32"


def test_weights_of_another_network_are_refused():
    with pytest.raises(ValueError, match="other layers"):
        load_weights(NETWORKS["default"](), WEIGHTS_DIRECTORY / "fast.onnx")


@pytest.mark.parametrize(("name", "depth"), [("dncnn", 20), ("sdcnn", 32)])
def test_a_published_network_has_its_depth(name, depth):
    assert sum(weight.ndim == 2 for weight in NETWORKS[name]().parameters()) == depth


def test_folded_normalisation_equals_batch_normalisation():
    torch.manual_seed(0)
    layer = NormalisedConv()
    x = torch.randn(8, 64, 16, 16) * 3 + 1
    with torch.no_grad():
        layer.gain += torch.rand(64)
        layer.bias += torch.rand(64)
        for _ in range(120):
            expected = layer(x)
        torch.testing.assert_close(layer.eval()(x), expected, atol=5e-3, rtol=0)


def test_dense_fringes_survive_resampling_up_to_the_border():
    y, x = torch.meshgrid(torch.arange(64.0), torch.arange(48.0), indexing="ij")
    cells = to_cells((2.2 * x - 2 * y + 0.005 * x * y + 1e-4 * y**3)[None, None])
    resampled = CellUpsampler()(CellDownsampler()(wrap_phase(cells)), cells)
    assert wrap_phase(resampled - cells).abs().max() < 5e-4


@pytest.mark.parametrize(("size", "stride"), [(3, 1), (4, 2), (17, 1)])
def test_a_kernel_over_cells_equals_the_one_over_pixels(size, stride):
    torch.manual_seed(0)
    kernel = torch.randn(size, size) / size
    pixels = torch.randn(1, 1, 16, 20)
    cells = functional.conv2d(to_cells(pixels), build_cell_kernel(kernel, stride), padding="same")
    expected = functional.conv2d(pixels, kernel[None, None], None, stride, (size - stride) // 2)
    torch.testing.assert_close(torch.pixel_shuffle(cells, 4 // stride), expected)


@pytest.mark.parametrize(("index", "cutoff"), [(0, 0.09), (1, 0.16)])
def test_a_detail_filter_has_the_response_of_a_wiener_filter(index, cutoff):
    head = FusionHead((8, 8), 1)
    for frequency in (0.03, cutoff):
        wave = torch.cos(2 * torch.pi * frequency * torch.arange(400.0)).expand(1, 1, 40, 400)
        quadrants = functional.conv2d(to_cells(wave), head.quadrant_means[..., None, None])
        filtered = to_pixels(functional.conv2d(quadrants, head.detail_kernels[index]))
        gain = (filtered * wave[..., 8:-8, 8:-8]).mean() / wave[..., 8:-8].square().mean()
        assert gain == pytest.approx(1 / (1 + (frequency / cutoff) ** 5), abs=0.05)


@pytest.mark.parametrize("sample_count", [4, 12, 13, 50, 131])
def test_blocks_lie_inside_the_axis_and_their_polynomials_are_orthonormal(sample_count):
    scales = ((12, 4), (48, 16), (128, 32))
    bases = build_block_bases(sample_count, scales, 12, "cpu")
    expected = torch.diag((torch.arange(12) < sample_count).float())
    for (length, _), basis in zip(scales, bases, strict=True):
        assert (basis.window.sum(1) > 0).all()
        assert ((basis.window > 0).sum(0) == min(length, sample_count)).all()
        for block in basis.analysis.split(12, 1):
            torch.testing.assert_close(block.T @ block, expected, atol=1e-5, rtol=0)


def test_with_any_weights_the_smoother_ignores_whole_cycles_and_removes_only_noise():
    torch.manual_seed(0)
    smoother = MultiscaleSmoother(((12, 4), (32, 8)), 12, 16).eval()
    variance = torch.full((1, 1, 40, 45), 1e-4)
    cells = (torch.arange(45.0) > 20) + 0.01 * torch.randn(1, 1, 40, 45)
    column_offsets = 2 * np.pi * torch.randint(-3, 4, (45,))
    row_offsets = 2 * np.pi * torch.randint(-3, 4, (40, 1))
    expected = smoother(UnwrappedCells(cells, cells), variance).shift
    actual = smoother(UnwrappedCells(cells + column_offsets, cells + row_offsets), variance).shift
    assert (actual - expected).abs().max() < 1e-4
    assert expected.abs().max() < 0.08
