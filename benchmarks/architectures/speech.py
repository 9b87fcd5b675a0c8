"""Speech and audio models from transformers."""

import torch

from .case import ROWS, Recipe
from .configs import classifier_maker, model_maker
from .inputs import classes, padding_mask, target_text

_SAMPLES, _FRAMES, _MELS = 400, 32, 8


def _waveforms(number):
    mask = padding_mask(number, _SAMPLES, stride=20)
    return {"input_values": torch.randn(ROWS, _SAMPLES) * mask, "attention_mask": mask}


def _transcribed_waveforms(number):
    return _waveforms(number) | {"labels": target_text(number)}


def _classified_waveforms(number):
    return _waveforms(number) | {"labels": classes()}


def _transcribed_frames(number):
    mask = padding_mask(number, _FRAMES, stride=2)
    features = torch.randn(ROWS, _FRAMES, _MELS) * mask[..., None]
    return {"input_features": features, "attention_mask": mask, "labels": target_text(number)}


def _transcribed_spectrograms(number):
    """Whisper has time last."""
    batch = _transcribed_frames(number)
    return batch | {"input_features": batch["input_features"].mT.contiguous()}


def _classified_spectrograms(_):
    return {"input_values": torch.randn(ROWS, _FRAMES, _MELS), "labels": classes()}


_NO_SPECAUGMENT = {"apply_spec_augment": False}
_CONVOLUTIONS = _NO_SPECAUGMENT | {
    "conv_dim": [16, 16],
    "conv_stride": [5, 4],
    "conv_kernel": [10, 4],
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
}


def _ctc(model_type, **changes):
    maker = model_maker("AutoModelForCTC", model_type, **_CONVOLUTIONS | changes)
    return Recipe(maker, _transcribed_waveforms)


def _seq2seq(model_type, microbatch, **changes):
    return Recipe(model_maker("AutoModelForSpeechSeq2Seq", model_type, **changes), microbatch)


def _classifier(model_type, microbatch, **changes):
    maker = classifier_maker("AutoModelForAudioClassification", model_type, **changes)
    return Recipe(maker, microbatch)


RECIPES = {
    "wav2vec2": _ctc("wav2vec2"),
    "wav2vec2-classifier": _classifier(
        "wav2vec2",
        _classified_waveforms,
        do_stable_layer_norm=True,
        feat_extract_norm="layer",
        **_CONVOLUTIONS,
    ),
    "hubert": _ctc("hubert", ctc_loss_reduction="mean"),
    "wavlm": _ctc("wavlm"),
    "wav2vec2-bert": Recipe(
        model_maker(
            "AutoModelForCTC",
            "wav2vec2-bert",
            feature_projection_input_dim=_MELS,
            conv_depthwise_kernel_size=3,
            **_NO_SPECAUGMENT,
        ),
        _transcribed_frames,
    ),
    "whisper": _seq2seq(
        "whisper",
        _transcribed_spectrograms,
        num_mel_bins=_MELS,
        max_source_positions=_FRAMES // 2,
        max_target_positions=16,
    ),
    "speech-to-text": _seq2seq(
        "speech_to_text", _transcribed_frames, input_feat_per_channel=_MELS, conv_channels=16
    ),
    "audio-spectrogram-transformer": _classifier(
        "audio-spectrogram-transformer",
        _classified_spectrograms,
        max_length=_FRAMES,
        num_mel_bins=_MELS,
        frequency_stride=4,
        time_stride=4,
    ),
}
