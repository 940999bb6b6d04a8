"""The U-Net of a diffusion model, such as ddpm-cifar10-32, written with brograph's public ops."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import brograph as bg

# The only value that this file implements for each of these settings. A file that leaves one out means the same.
FIXED_SETTINGS = {
    "_class_name": "UNet2DModel",
    "act_fn": "silu",
    "add_attention": True,
    "attn_norm_num_groups": None,
    "center_input_sample": False,
    "class_embed_type": None,
    "downsample_type": "conv",
    "mid_block_scale_factor": 1,
    "mid_block_type": "UNetMidBlock2D",
    "num_class_embeds": None,
    "resnet_time_scale_shift": "default",
    "time_embedding_type": "positional",
    "upsample_type": "conv",
}
BLOCKS = {"DownBlock2D", "AttnDownBlock2D", "UpBlock2D", "AttnUpBlock2D"}
# Older checkpoints have the names on the left.
RENAMED = {".query.": ".to_q.", ".key.": ".to_k.", ".value.": ".to_v.", ".proj_attn.": ".to_out.0."}


def read_settings(path: Path, fixed: dict[str, Any]) -> dict[str, Any]:
    """A JSON file of settings, which may differ from none of those in `fixed`."""
    try:
        settings = dict(json.loads(path.read_bytes()))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path} is not a JSON object: {error}") from None
    for name, value in fixed.items():
        if settings.get(name, value) != value:
            raise ValueError(f"{path} sets {name} to {settings[name]!r}, and only {value!r} is supported")
    return settings


@dataclass(frozen=True)
class UNet:
    config: dict[str, Any]
    weights: dict[str, bg.Tensor]

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Reads `config.json` and `diffusion_pytorch_model.safetensors`, as diffusers saves a `UNet2DModel`."""
        config = read_settings(folder / "config.json", FIXED_SETTINGS)
        if unknown := {*config["down_block_types"], *config["up_block_types"]} - BLOCKS:
            raise ValueError(f"{folder / 'config.json'} has blocks that are not supported: {sorted(unknown)}")
        weights = {}
        for name, weight in bg.load_weights(folder / "diffusion_pytorch_model.safetensors").items():
            for old, new in RENAMED.items():
                name = name.replace(old, new)
            weights[name] = weight.astype(bg.float32)
        return cls(config, weights)

    @property
    def image_shape(self) -> tuple[int, int, int]:
        size = self.config["sample_size"]
        height, width = (size, size) if isinstance(size, int) else size
        return self.config["in_channels"], height, width

    def predict_noise(self, images: bg.Tensor, time: bg.Tensor) -> bg.Tensor:
        """The noise in `(batch, channels, height, width)` images at a 0-d time."""
        when = self._time_features(time)
        x, skips = self._down(self._conv(images, "conv_in"), when)
        x = self._attention(self._residual(x, when, "mid_block.resnets.0"), "mid_block.attentions.0")
        x = self._up(self._residual(x, when, "mid_block.resnets.1"), skips, when)
        return self._conv(bg.silu(self._norm(x, "conv_norm_out")), "conv_out")

    def _time_features(self, time: bg.Tensor) -> bg.Tensor:
        half = self.config["block_out_channels"][0] // 2
        exponents = -math.log(10000) * bg.arange(half, dtype=bg.float32) / (half - self.config["freq_shift"])
        angles = time.astype(bg.float32) * bg.exp(exponents)
        waves = [bg.sin(angles), bg.cos(angles)]
        features = bg.concat(waves[::-1] if self.config["flip_sin_to_cos"] else waves)
        hidden = bg.silu(self._linear(features, "time_embedding.linear_1"))
        return bg.silu(self._linear(hidden, "time_embedding.linear_2"))

    def _down(self, x: bg.Tensor, when: bg.Tensor) -> tuple[bg.Tensor, list[bg.Tensor]]:
        skips, kinds = [x], self.config["down_block_types"]
        for level, kind in enumerate(kinds):
            for layer in range(self.config["layers_per_block"]):
                x = self._layer(x, when, kind, f"down_blocks.{level}", layer)
                skips.append(x)
            if level < len(kinds) - 1:
                padding = self.config["downsample_padding"]
                x = bg.pad(x, (padding, padding or 1, padding, padding or 1))
                x = bg.conv2d(x, *self._parameters(f"down_blocks.{level}.downsamplers.0.conv"), stride=2)
                skips.append(x)
        return x, skips

    def _up(self, x: bg.Tensor, skips: list[bg.Tensor], when: bg.Tensor) -> bg.Tensor:
        kinds = self.config["up_block_types"]
        for level, kind in enumerate(kinds):
            for layer in range(self.config["layers_per_block"] + 1):
                x = self._layer(bg.concat([x, skips.pop()], axis=1), when, kind, f"up_blocks.{level}", layer)
            if level < len(kinds) - 1:
                x = self._conv(bg.interpolate(x, scale_factor=2), f"up_blocks.{level}.upsamplers.0.conv")
        return x

    def _layer(self, x: bg.Tensor, when: bg.Tensor, kind: str, block: str, layer: int) -> bg.Tensor:
        x = self._residual(x, when, f"{block}.resnets.{layer}")
        return self._attention(x, f"{block}.attentions.{layer}") if kind.startswith("Attn") else x

    def _residual(self, x: bg.Tensor, when: bg.Tensor, name: str) -> bg.Tensor:
        h = self._conv(bg.silu(self._norm(x, f"{name}.norm1")), f"{name}.conv1")
        h = h + self._linear(when, f"{name}.time_emb_proj")[:, None, None]
        h = self._conv(bg.silu(self._norm(h, f"{name}.norm2")), f"{name}.conv2")
        return h + (x if x.shape == h.shape else self._conv(x, f"{name}.conv_shortcut"))

    def _attention(self, x: bg.Tensor, name: str) -> bg.Tensor:
        batch, channels, height, width = x.shape
        head_size = self.config["attention_head_dim"] or channels
        pixels = bg.moveaxis(self._norm(x, f"{name}.group_norm"), 1, -1)
        q, k, v = (
            bg.moveaxis(self._linear(pixels, f"{name}.to_{part}").reshape(batch, height * width, -1, head_size), 2, 1)
            for part in "qkv"
        )
        merged = bg.moveaxis(bg.scaled_dot_product_attention(q, k, v), 1, 2).reshape(pixels.shape)
        return x + bg.moveaxis(self._linear(merged, f"{name}.to_out.0"), -1, 1)

    def _conv(self, x: bg.Tensor, name: str) -> bg.Tensor:
        weight, bias = self._parameters(name)
        return bg.conv2d(x, weight, bias, padding=weight.shape[-1] // 2)

    def _linear(self, x: bg.Tensor, name: str) -> bg.Tensor:
        return bg.linear(x, *self._parameters(name))

    def _norm(self, x: bg.Tensor, name: str) -> bg.Tensor:
        return bg.group_norm(x, self.config["norm_num_groups"], *self._parameters(name), eps=self.config["norm_eps"])

    def _parameters(self, name: str) -> tuple[bg.Tensor, bg.Tensor]:
        return self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
