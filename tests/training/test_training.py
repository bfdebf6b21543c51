"""The trainer and the export. These need the extra [train]."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

torch = pytest.importorskip("torch")

import onnx_ir

from unspeckle import denoise
from unspeckle.cli.app import main
from unspeckle.metrics import phase_error
from unspeckle.models.runtime import WEIGHTS_DIRECTORY, load_model
from unspeckle.networks.catalogue import NETWORKS, load_weights
from unspeckle.simulation.instrument import Speckle
from unspeckle.simulation.speckle import Pupil, observe
from unspeckle.training import loop, objectives, trainer
from unspeckle.training.data import stream_batches
from unspeckle.training.images import ImageBatch
from unspeckle.training.optimisers import Muon
from unspeckle.training.recipe import RECIPE_DIRECTORY, Recipe, Stage, load_recipe
from unspeckle.training.scenes import augment_scene_batch, simulate_scene_batch

FORMAT_1_DIRECTORY = Path(__file__).parents[1] / "networks" / "data"
SHORT_RECIPE = Recipe(
    "fast",
    [
        Stage("coarse", 3, 1e-3, [[2, 48, 48]], 2),
        Stage("joint", 5, 1e-3, [[1, 50, 70], [2, 7, 9]], 2),
    ],
)
DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


def create_run(recipe, checkpoint_path, minutes=None, device="cpu"):
    torch.manual_seed(recipe.seed)
    return loop.TrainingRun(NETWORKS[recipe.network]().to(device), recipe, checkpoint_path, minutes)


def ignore_progress(fraction, loss):
    pass


def list_changed_weights(run):
    before = {name: weight.clone() for name, weight in run.network.state_dict().items()}
    run.run_stages(ignore_progress)
    after = run.network.state_dict()
    return [name for name in before if not torch.equal(before[name], after[name])]


@pytest.mark.parametrize("name", ["sdcnn", "dncnn"])
def test_a_published_model_ended_its_training_as_its_recipe_does(name):
    recorded = load_model(name).training["recipe"]
    expected = load_recipe(name).to_table()
    last_stages = expected["stages"][-len(recorded["stages"]) :]
    for recorded_stage, stage in zip(recorded["stages"], last_stages, strict=True):
        assert stage | recorded_stage == stage
    assert recorded["scenes"] == expected["scenes"]


@pytest.mark.parametrize("path", sorted(RECIPE_DIRECTORY.iterdir()), ids=lambda path: path.stem)
def test_every_shipped_recipe_names_known_scenes_and_objectives(path):
    recipe = load_recipe(path.stem)
    trainer.check_recipe(recipe)
    with pytest.raises(ValueError, match="scenes must be one of"):
        trainer.check_recipe(replace(recipe, stages=[replace(recipe.stages[0], scenes={"fog": 1})]))


def test_a_format_1_recipe_is_read_whole(tmp_path):
    stage = "[[stages]]\nobjective = '{}'\nsteps = 9\nlearning_rate = 0.1\nbatches = [[1, 8, 8]]\n"
    stages = "".join(map(stage.format, ("pilot", "cascade", "refiner", "lens")))
    path = tmp_path / "recipe.toml"
    path.write_text(f"network = 'default'\n{stages}lanes = 2\nshowings = 5\nshare = 0.25\n")
    recipe = load_recipe(path)
    assert [x.objective for x in recipe.stages] == ["coarse", "smoother", "refiner", "defects"]
    assert recipe.stages[-1] == Stage("defects", 9, 0.1, [[1, 8, 8]], 2, 0.25, None, 5)


def test_a_mixture_draws_each_kind_by_its_weight():
    batch = simulate_scene_batch(
        [80, 8, 8], {"clean": 3, "severe": 1}, [], np.random.default_rng(0)
    )
    is_clean = (batch.phase - batch.truth).cos().amin((1, 2, 3)) > 0.999
    assert is_clean.float().mean() == pytest.approx(0.75, abs=0.2)  # four standard deviations


@pytest.mark.parametrize("seed", range(6))
def test_an_augmented_batch_keeps_its_locations_on_its_defects(seed):
    rng = np.random.default_rng(seed)
    batch = simulate_scene_batch([2, 160, 160 + 40 * (seed % 2)], "defects", [], rng)
    batch = augment_scene_batch(batch, rng)
    for defects, locations in zip(batch.defects[:, 0], batch.defect_locations, strict=True):
        rows, columns, _ = locations[locations[:, 2] > 1].long().clamp(min=0).T
        assert len(rows)
        assert defects[rows, columns].all()


def test_a_batch_is_used_repeat_count_times_and_a_resume_repeats_the_stream():
    recipe = Recipe("fast", [Stage("joint", 64 * 4, 1e-3, [[1, 4, 4]], repeat_count=2)], "clean")

    def list_checksums(first_step):
        stream = stream_batches(recipe, 0, first_step, torch.device("cpu"))
        return [float(batch.truth.abs().double().sum()) for (batch,) in stream]

    checksums = list_checksums(0)
    assert np.unique_counts(checksums).counts.max() == 2
    assert len(set(checksums)) == 64 * 2.5  # half of the slots are first renewed after one use
    assert list_checksums(200) == checksums[200:]


def test_muon_equals_pytorchs_to_the_precision_of_bfloat16():
    torch.manual_seed(0)
    shapes = [(8, 24), (8, 24), (20, 6)]
    actual, expected = ([torch.ones(x, requires_grad=True) for x in shapes] for _ in range(2))
    reference = torch.optim.Muon(expected, lr=1, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    optimiser = Muon(actual, 0.1)
    for _ in range(3):
        for first, second in zip(actual, expected, strict=True):
            first.grad = second.grad = torch.randn_like(first)
        optimiser.step()
        reference.step()
    torch.testing.assert_close(actual, expected, atol=0.05, rtol=0)


def test_the_image_losses_count_grey_levels():
    def identity(image):
        return image

    identity.inputs = ["image"]
    errors = torch.tensor([0.5, -3.0]).view(2, 1, 1, 1)
    batch = ImageBatch(errors / 127.5, 0 * errors, errors)
    assert objectives.compute_smooth_l1(identity, batch).tolist() == pytest.approx([0.125, 2.5])
    assert objectives.compute_mse(identity, batch).tolist() == pytest.approx([0.25, 9])
    assert objectives.compute_rmse(identity, batch).tolist() == pytest.approx([0.5, 3])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "name", ["sdcnn", "dncnn", "sdcnn-paper", "dncnn-paper-1", "dncnn-paper-2", "dncnn-paper-3"]
)
def test_each_paper_recipe_runs_and_changes_every_kernel(name, device, tmp_path):
    recipe = load_recipe(name)
    stages = [replace(x, steps=1, learning_rate=0.1, batches=[[2, 16, 16]]) for x in recipe.stages]
    run = create_run(replace(recipe, stages=stages), tmp_path / "run", device=device)
    changed = list_changed_weights(run)
    assert {x for x in run.network.state_dict() if x.endswith("weight")} <= set(changed)
    assert ("stack.layers.2.mean" in changed) == recipe.batch_statistics


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("objective", "expected"),
    [
        ("coarse", "coarse_estimator"),
        ("smoother", "smoother"),
        ("refiner", "residual_estimator smoother fusion_head"),
        ("defects", "defect_refiner"),
        ("fine", "residual_estimator smoother fusion_head defect_refiner"),
        ("joint", "coarse_estimator residual_estimator smoother fusion_head defect_refiner"),
    ],
)
def test_an_objective_trains_its_stages_and_no_others(objective, expected, device, tmp_path):
    step_count = 4 if device == "cuda" else 1  # a graph is replayed from the third step
    recipe = Recipe("default", [Stage(objective, step_count, 1e-2, [[2, 70, 90]])])
    changed = list_changed_weights(create_run(recipe, tmp_path / "run", device=device))
    assert {name.split(".")[0] for name in changed} == set(expected.split())


@pytest.mark.parametrize("device", DEVICES)
def test_training_lowers_the_loss(device, tmp_path):
    recipe = Recipe("fast", [Stage("coarse", 60, 1e-2, [[4, 48, 48]])], "holography")
    losses = []
    run = create_run(recipe, tmp_path / "run", device=device)
    run.run_stages(lambda fraction, loss: losses.append(loss))
    assert np.mean(losses[-10:]) < 0.75 * np.mean(losses[:10])


def test_a_resumed_run_ends_exactly_where_an_uninterrupted_one_does(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "_CHECKPOINT_SECONDS", 0)
    uninterrupted = create_run(SHORT_RECIPE, tmp_path / "uninterrupted")
    uninterrupted.run_stages(ignore_progress)

    def interrupt(fraction, loss):
        if fraction > 0.65:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        create_run(SHORT_RECIPE, tmp_path / "interrupted").run_stages(interrupt)
    resumed = create_run(SHORT_RECIPE, tmp_path / "interrupted")
    assert (resumed.progress.stage, resumed.progress.step) == (1, 3)
    resumed.run_stages(ignore_progress)
    expected = uninterrupted.network.state_dict()
    torch.testing.assert_close(resumed.network.state_dict(), expected, rtol=0, atol=0)
    with pytest.raises(ValueError, match="another recipe, seed, start or time budget"):
        create_run(replace(SHORT_RECIPE, seed=1), tmp_path / "interrupted")


def test_a_time_budget_ends_every_stage(tmp_path):
    stages = [replace(stage, steps=10**9) for stage in SHORT_RECIPE.stages]
    run = create_run(replace(SHORT_RECIPE, stages=stages), tmp_path / "run", 0.01)
    fractions = []
    run.run_stages(lambda fraction, loss: fractions.append(fraction))
    assert run.progress.stage == 2
    assert fractions == sorted(fractions)
    assert fractions[0] < 0.5 <= fractions[-1]


def test_a_diverging_run_stops_with_its_learning_rate(tmp_path):
    run = create_run(Recipe("fast", [Stage("coarse", 30, 0.5, [[1, 8, 8]])]), tmp_path / "run")
    next(run.network.parameters()).data.fill_(np.nan)
    with pytest.raises(ValueError, match=r"diverged at learning_rate=0\.5"):
        run.run_stages(ignore_progress)


def test_a_recipe_names_its_start_and_the_model_records_the_chain(tmp_path, noisy, capsys):
    (WEIGHTS_DIRECTORY / "dncnn.onnx").copy(tmp_path / "start.onnx")
    stage = "[[stages]]\nobjective = 'rmse'\nsteps = 1\nlearning_rate = 1e-6\nbatches = [[1, 8, 8]]"
    settings = "network = 'dncnn'\nstart = 'start.onnx'\nbatch_statistics = false"
    (tmp_path / "recipe.toml").write_text(f"{settings}\nscenes = {{ photographs = 1 }}\n{stage}")
    arguments = ["train", str(tmp_path / "recipe.toml"), "-o", str(tmp_path / "tuned.onnx")]
    assert main([*arguments, "--start", str(WEIGHTS_DIRECTORY / "sdcnn.onnx")]) == 1
    assert "holds the sdcnn network" in capsys.readouterr().err
    assert main(arguments) == 0
    record = load_model("dncnn", tmp_path / "tuned.onnx").training
    assert record["start"] == load_model("dncnn").sha256
    assert record["parent"] == load_model("dncnn").training
    tuned, shipped = (
        denoise(noisy[:32, :32], method="dncnn", model=x) for x in (tmp_path / "tuned.onnx", None)
    )
    assert phase_error(tuned, shipped) < 1e-3


def test_the_command_tunes_a_format_1_model_like_a_map_and_resumes(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    field = observe(np.zeros((256, 256)), np.random.default_rng(0), pupil=Pupil((9, 3)))
    np.save("stack.npy", [np.angle(field), -np.angle(field)])
    start = FORMAT_1_DIRECTORY / "fast-0.onnx"
    arguments = ["train", "fast", "--like", "stack.npy", "--minutes", "0.01", "--start", str(start)]
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(trainer, "export_model", lambda *arguments, overwrite: 1 / 0)
        main(arguments)
    assert "stack.npy, frame 1: grain" in capsys.readouterr().out
    assert main(arguments) == 0
    assert "resuming" in capsys.readouterr().out
    assert not Path("model.checkpoint").exists()
    assert b"site-packages" not in Path("model.onnx").read_bytes()
    record = json.loads(onnx_ir.load("model.onnx").metadata_props["training"])
    assert record["start"] == load_model("fast", start).sha256
    assert [x["grain_down"] for x in record["recipe"]["like"]] == pytest.approx([9, 9], rel=0.2)
    tuned, original = (denoise(field, method="fast", model=x) for x in ("model.onnx", start))
    assert 0 < phase_error(tuned, original) < 0.02
    load_weights(NETWORKS["fast"](), Path("model.onnx"))


def test_tuning_like_a_map_starts_from_the_shipped_model():
    speckle = Speckle(9, 3, 0, 0.8, 0.9)
    recipe = load_recipe("default").adapt_to_speckle([speckle])
    assert recipe.start == WEIGHTS_DIRECTORY / "default.onnx"
    assert [stage.objective for stage in recipe.stages] == ["joint"]
    with pytest.raises(ValueError, match="only the networks default and fast"):
        load_recipe("sdcnn").adapt_to_speckle([speckle])


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("netwrok = 'default'", [], "not a valid recipe"),
        ("network = ", [], "not a valid recipe"),
        (None, ["--minutes", "-1"], "positive"),
        (None, ["--device", "tpu"], "device must be"),
        (None, ["-o", "model.pt"], ".onnx"),
        (None, ["--period", "256"], "maps of --like"),
        (None, ["--like", "absent.tif"], "absent.tif"),
        (None, ["--start", "absent.onnx"], "absent.onnx"),
    ],
)
def test_a_bad_request_is_refused_before_training(tmp_path, capsys, text, options, message):
    (tmp_path / "recipe.toml").write_text(text or "")
    assert main(["train", str(tmp_path / "recipe.toml") if text else "default", *options]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
