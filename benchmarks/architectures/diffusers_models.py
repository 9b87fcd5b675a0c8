"""Denoisers and an autoencoder from diffusers."""

import torch
from torch.nn import functional

from .case import ROWS, Recipe
from .inputs import LENGTH, padding_mask, pixels

_CHANNELS, _SIZE, _TEXT_WIDTH = 4, 8, 16


def _latents():
    return torch.randn(ROWS, _CHANNELS, _SIZE, _SIZE)


def _timesteps():
    return torch.randint(1000, (ROWS,))


def _prompts():
    return torch.randn(ROWS, LENGTH, _TEXT_WIDTH)


def _padded_prompts(number):
    return {"encoder_hidden_states": _prompts(), "encoder_attention_mask": padding_mask(number)}


def _pooled_prompts(_):
    pooled = torch.randn(ROWS, _TEXT_WIDTH)
    return {"encoder_hidden_states": _prompts(), "pooled_projections": pooled}


def _noisy(conditions):
    def microbatch(number):
        given = {"timestep": _timesteps(), **conditions(number)}
        return {"noisy": _latents(), "noise": _latents(), "conditions": given}

    return microbatch


def _noisy_patches(number):
    """Flux takes a sequence of patches, their coordinates, and a time between 0 and 1."""
    grid = torch.cartesian_prod(torch.zeros(1), torch.arange(4.0), torch.arange(4.0))
    given = {"timestep": torch.rand(ROWS), "img_ids": grid, "txt_ids": torch.zeros(LENGTH, 3)}
    noisy, noise = (torch.randn(ROWS, len(grid), _CHANNELS) for _ in range(2))
    return {"noisy": noisy, "noise": noise, "conditions": given | _pooled_prompts(number)}


def _denoising_loss(model, batch):
    return functional.mse_loss(model(batch["noisy"], **batch["conditions"]).sample, batch["noise"])


def _images_and_noise(_):
    return {"images": pixels(size=2 * _SIZE), "noise": _latents()}


def _variational_loss(model, batch):
    posterior = model.encode(batch["images"]).latent_dist
    decoded = model.decode(posterior.mean + posterior.std * batch["noise"]).sample
    return functional.mse_loss(decoded, batch["images"]) + 1e-3 * posterior.kl().mean()


def _model(class_name, microbatch, loss_fn=_denoising_loss, **settings):
    def make():
        import diffusers

        return getattr(diffusers, class_name)(**settings)

    return Recipe(make, microbatch, loss_fn)


_LATENT = {"sample_size": _SIZE, "in_channels": _CHANNELS, "out_channels": _CHANNELS}
_STAGES = {"block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 4}
_LAYERS = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 16}
_JOINT = {"joint_attention_dim": _TEXT_WIDTH, "pooled_projection_dim": _TEXT_WIDTH}

RECIPES = {
    "diffusers-unet": _model(
        "UNet2DModel",
        _noisy(lambda _: {}),
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        **_LATENT | _STAGES,
    ),
    "diffusers-conditional-unet": _model(
        "UNet2DConditionModel",
        _noisy(_padded_prompts),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=_TEXT_WIDTH,
        attention_head_dim=2,
        **_LATENT | _STAGES,
    ),
    "diffusers-vae": _model(
        "AutoencoderKL",
        _images_and_noise,
        _variational_loss,
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        **_STAGES,
    ),
    "diffusers-pixart": _model(
        "PixArtTransformer2DModel",
        _noisy(_padded_prompts),
        caption_channels=_TEXT_WIDTH,
        cross_attention_dim=32,
        use_additional_conditions=False,
        **_LATENT | _LAYERS,
    ),
    "diffusers-sd3": _model(
        "SD3Transformer2DModel",
        _noisy(_pooled_prompts),
        caption_projection_dim=32,
        pos_embed_max_size=_SIZE,
        **_LATENT | _LAYERS | _JOINT,
    ),
    "diffusers-flux": _model(
        "FluxTransformer2DModel",
        _noisy_patches,
        in_channels=_CHANNELS,
        num_single_layers=1,
        axes_dims_rope=(4, 6, 6),
        **_LAYERS | _JOINT,
    ),
}
