"""The diffusion example on the real ddpm-cifar10-32, against diffusers."""

import importlib
import json
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest

import brograph as bg

pytestmark = pytest.mark.peers


@pytest.fixture(scope="module")
def example():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[2] / "examples")
        return importlib.import_module("diffusion")


def random_model(path, **settings):
    import torch
    from diffusers import DDPMScheduler, UNet2DModel

    torch.manual_seed(0)
    UNet2DModel(**settings).save_pretrained(path)
    DDPMScheduler().save_pretrained(path)
    return path


@pytest.fixture(scope="module")
def folder(example, tmp_path_factory):
    """The real model, or where the hub does not serve it, a random one of its shape."""
    try:
        return example.find_model(example.MODEL, example.MODEL_FILES)
    except ValueError as error:
        warnings.warn(f"testing random weights, since {error}", stacklevel=1)
    return random_model(
        tmp_path_factory.mktemp("cifar"),
        sample_size=32,
        block_out_channels=(128, 256, 256, 256),
        down_block_types=("DownBlock2D", "AttnDownBlock2D", "DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D", "AttnUpBlock2D", "UpBlock2D"),
        attention_head_dim=None,
        downsample_padding=0,
        flip_sin_to_cos=False,
        freq_shift=1,
        norm_eps=1e-6,
    )


@pytest.fixture(scope="module")
def small_folder(tmp_path_factory):
    """The other value of each setting: several heads, even padding, one oblong channel."""
    return random_model(
        tmp_path_factory.mktemp("small"),
        sample_size=(8, 12),
        in_channels=1,
        out_channels=1,
        layers_per_block=1,
        block_out_channels=(16, 24),
        norm_num_groups=4,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    )


def diffusers_steps(folder, noise, steps):
    import torch
    from diffusers import DDIMScheduler, UNet2DModel

    model = UNet2DModel.from_pretrained(folder, low_cpu_mem_usage=False).requires_grad_(False)
    scheduler = DDIMScheduler.from_pretrained(folder, timestep_spacing="trailing")
    scheduler.set_timesteps(steps)
    images = torch.from_numpy(noise)
    for time in scheduler.timesteps:
        images = scheduler.step(model(images, time).sample, time, images, use_clipped_model_output=True).prev_sample
        yield images.numpy()


@pytest.mark.parametrize(("model", "count", "steps"), [("folder", 1, 10), ("small_folder", 3, 2)])
def test_every_step_matches_diffusers_with_no_eager_op(example, request, model, count, steps):
    path, eager_ops = request.getfixturevalue(model), bg.stats().eager_ops
    sampler = example.Sampler(path, count)
    noise = np.random.default_rng(0).standard_normal(sampler.shape, np.float32)
    for ours, expected in zip(sampler.denoise(noise, steps), diffusers_steps(path, noise, steps), strict=True):
        np.testing.assert_allclose(ours.numpy(), expected, rtol=0, atol=1e-3)
    assert bg.stats().eager_ops == eager_ops


def test_the_picture_holds_the_images_side_by_side(example, small_folder, tmp_path):
    from PIL import Image

    options = ["--model", str(small_folder), "--count", "3", "--steps", "2", "--zoom", "2", "--seed", "5"]
    example.main([str(tmp_path / "sheet.png"), *options])
    noise = np.random.default_rng(5).standard_normal((3, 1, 8, 12), np.float32)
    *_, images = diffusers_steps(small_folder, noise, 2)
    first, second, third = (images[:, 0] + 1) * 127.5
    with Image.open(tmp_path / "sheet.png") as sheet:
        expected = np.block([[first, second], [third, np.zeros_like(third)]])
        np.testing.assert_allclose(np.asarray(sheet)[::2, ::2, 0], expected, rtol=0, atol=1)


def refusal(example, capsys, *arguments):
    with pytest.raises(SystemExit) as stopped:
        example.main(list(map(str, arguments)))
    assert stopped.value.code == 2
    return capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("a.txt", [], "picture format"),
        ("missing/a.png", [], "no folder"),
        ("a.png", ["--count", 0], "--count must be at least 1"),
        ("a.png", ["--count", 3, "--steps", 1001], "from 1 to 1000"),
    ],
)
def test_a_bad_argument_is_named(example, small_folder, tmp_path, capsys, name, options, message):
    assert message in refusal(example, capsys, tmp_path / name, "--model", small_folder, *options)


@pytest.mark.parametrize(
    ("file", "name", "value"),
    [("config.json", "act_fn", "mish"), ("scheduler_config.json", "prediction_type", "v_prediction")],
)
def test_a_setting_that_is_not_implemented_is_refused(example, small_folder, tmp_path, capsys, file, name, value):
    shutil.copytree(small_folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / file).write_text(json.dumps(json.loads((tmp_path / file).read_text()) | {name: value}))
    assert f"sets {name} to '{value}'" in refusal(example, capsys, tmp_path / "a.png", "--model", tmp_path)
